"""An experience store: scored groups, in the order of their arrival, for models of one tokenizer."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from rlcore.buffer.jsonl_log import JsonlLog
from rlcore.buffer.log import Log
from rlcore.buffer.records import FORMAT_VERSION, Record, decode_group, encode_group
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.chains import chains_of
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.stop import StopRequest
from rlcore.core.trajectory import Group
from rlcore.core.urls import Url
from rlcore.core.version import __version__

_GROUPS_PER_READ = 4  # no more than these are in memory as text


@dataclass(frozen=True)
class ModelInfo:
    """What a store must know of the run's policy, to tell whether stored ids and log-probs are valid for it."""

    path: str  # only for messages
    tokenizer: str  # a fingerprint
    temperature: float
    vocab: int
    context: int
    needs_rewards: bool = True  # of the run's algorithm


class Store:
    """A store keeps the format that it was created in, so older releases and users' scripts can still read it."""

    def __init__(self, config: BufferConfig, model: ModelInfo, stop: StopRequest | None = None) -> None:
        """Refuses a store of another tokenizer or temperature. Nothing is written until `create`."""
        assert config.store
        self.name, self._model = config.store, model
        self._weights: str | None = None
        self._format = FORMAT_VERSION
        self._log: Log
        if isinstance(config.store, Url):
            from rlcore.buffer.sql_log import SqlLog

            self._log = SqlLog(config.store, config, stop or StopRequest())
        else:
            self._log = JsonlLog(Path(config.store))
        self.id = None if (header := self._log.open()) is None else self._accept(header)  # None while it is empty

    def create(self, weights: str = "") -> None:
        """`weights` is a fingerprint of the model that the run has started from."""
        model, self._weights = self._model, weights
        header = {"format": FORMAT_VERSION, "rlcore": __version__, "id": secrets.token_hex(8), "model": model.path}
        header |= {"tokenizer": model.tokenizer, "temperature": model.temperature}
        self.id = self.id or self._accept(self._log.create(header))

    @property
    def holds_supports(self) -> bool:
        """A release that reads only the earlier formats would overlook them, and train on the wrong log-probs."""
        return self._format >= 3

    def count(self) -> int:
        return self._log.count() if self.id else 0

    def claim_seed(self, seed: int, run: str) -> int:
        """The first seed from `seed` on that no other run has claimed. Two runs with one would draw the same groups."""
        return next(own for own in count(seed) if self._log.note(f"seed/{own}", {"run": run}).get("run") == run)

    def append(self, groups: Sequence[Group], run: str, step: int) -> int:
        """Returns the last group's position. A run's draw is stored once, even if a resume repeats its step."""
        # A release that reads only the earlier formats would take a tree for one sequence.
        if self._format < 3 and any(sample.trajectory.forks for group in groups for sample in group.samples):
            raise SourceFailed(
                f"buffer.store={self.name} has format {self._format}, which cannot hold an episode that branches; "
                "name a new store"
            )
        origin = {"step": step, "tokenizer": self._model.tokenizer, "weights": self._weights}
        encoders = {f"{run}/{group.draw}": partial(encode_group, group, origin, self._format) for group in groups}
        return self._log.append(encoders)

    def read(self, after: int, limit: int) -> list[Group]:
        """Up to `limit` groups after a position. Their draws are renumbered by position: each run counts its own."""
        groups: list[Group] = []
        while len(groups) < limit:
            records = self._log.read(after + len(groups), min(_GROUPS_PER_READ, limit - len(groups)))
            for position, record in enumerate(records, start=after + len(groups) + 1):
                try:
                    groups.append(replace(self._decode(record), draw=position - 1))
                except ValueError as fault:
                    raise SourceFailed(f"buffer.store={self.name}: group {position} cannot be used: {fault}") from None
            if len(records) < _GROUPS_PER_READ:
                break
        return groups

    def _accept(self, header: Record) -> str:
        """Checks the header, takes its format, and returns the store's id."""
        model, name = self._model, f"buffer.store={self.name}"
        if missing := [key for key in ("id", "model", "tokenizer", "temperature") if key not in header]:
            raise UserError(f"{name} is damaged: its header lacks {missing[0]}")
        if header["tokenizer"] != model.tokenizer:
            raise UserError(
                f"{name} was written with another tokenizer, that of {header['model']}, so its token ids mean "
                f"nothing to {model.path}; use a model with that tokenizer, or another store"
            )
        if header["temperature"] != model.temperature:
            raise UserError(
                f"{name} was sampled with rollout.temperature={header['temperature']}, but this run has "
                f"{model.temperature}; set the store's temperature, or use another store"
            )
        self._format = header["format"]
        return str(header["id"])

    def _decode(self, record: Record) -> Group:
        model, group = self._model, decode_group(record)
        if record.get("tokenizer") != model.tokenizer:  # files can be joined
            raise ValueError("it was written with another tokenizer")
        if model.needs_rewards and any(not sample.score and not sample.is_left_out for sample in group.samples):
            raise ValueError("it was explored without rewards, so only algorithm.name=distill can train on it")
        replies = [sample.trajectory.ids for sample in group.samples]
        supports = [sample.trajectory.support.others for sample in group.samples if sample.trajectory.support]
        for ids in (ids for ids in [group.prompt_ids, *replies, *supports] if len(ids)):
            if not 0 <= ids.min() <= ids.max() < model.vocab:
                raise ValueError(
                    f"it has token {ids.min() if ids.min() < 0 else ids.max()}, which is outside the model's vocabulary"
                )
        trees = (chains_of(sample.trajectory, len(group.prompt_ids)) for sample in group.samples)
        length = max(chain.stop for chains in trees for chain in chains)
        if length > model.context:
            raise ValueError(f"it has {length} tokens, over the model's context of {model.context}")
        if self._weights not in (None, record.get("weights")):  # its versions are another model's, and say nothing here
            for sample in group.samples:
                sample.trajectory.versions[:] = -1
        return group
