"""An experience store: scored groups, in the order of their arrival, for models of one tokenizer."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from rlcore.buffer.jsonl_log import JsonlLog
from rlcore.buffer.log import FORMAT_VERSION, Log
from rlcore.buffer.records import Record, group_of, record_of
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.trajectory import Group
from rlcore.core.urls import Url
from rlcore.core.version import __version__


@dataclass(frozen=True)
class Fit:
    """What gives a group's ids and log-probs their meaning, and the limits of the models that read it."""

    model: str  # only for messages
    tokenizer: str  # a fingerprint
    temperature: float
    vocab: int
    context: int


class Store:
    def __init__(self, config: BufferConfig, fit: Fit, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Refuses one that does not fit. Nothing is written until `create`."""
        assert config.store
        self.name, self._fit = config.store, fit
        self._weights: str | None = None
        self._log: Log
        if isinstance(config.store, Url):
            from rlcore.buffer.sql_log import SqlLog

            self._log = SqlLog(config.store, config, meanwhile)
        else:
            self._log = JsonlLog(Path(config.store))
        self.id = None if (header := self._log.open()) is None else self._checked(header)  # None while it is empty

    def create(self, weights: str = "") -> None:
        """`weights` is a fingerprint of the model that the run has started from."""
        fit, self._weights = self._fit, weights
        header = {"format": FORMAT_VERSION, "rlcore": __version__, "id": secrets.token_hex(8), "model": fit.model}
        header |= {"tokenizer": fit.tokenizer, "temperature": fit.temperature}
        self.id = self.id or self._checked(self._log.create(header))

    def count(self) -> int:
        return self._log.count() if self.id else 0

    def claim_seed(self, seed: int, run: str) -> int:
        """The first from `seed` that no other run has written with: two with one seed would draw the same groups."""
        return next(own for own in count(seed) if self._log.note(f"seed/{own}", {"run": run}).get("run") == run)

    def append(self, groups: Sequence[Group], run: str, step: int) -> int:
        """A draw of a run is stored once, however often its step is repeated. Returns the last one's position."""
        origin = {"step": step, "tokenizer": self._fit.tokenizer, "weights": self._weights}
        return self._log.append({f"{run}/{group.draw}": origin | record_of(group) for group in groups})

    def read(self, after: int, limit: int) -> list[Group]:
        """Their draws are renumbered by position, since each run has counted its own."""
        groups = []
        for position, record in enumerate(self._log.read(after, limit), start=after + 1):
            try:
                groups.append(replace(self._fitting(record), draw=position - 1))
            except ValueError as fault:
                raise SourceFailed(f"buffer.store={self.name}: group {position} cannot be used: {fault}") from None
        return groups

    def _checked(self, header: Record) -> str:
        fit, name = self._fit, f"buffer.store={self.name}"
        if missing := [key for key in ("id", "model", "tokenizer", "temperature") if key not in header]:
            raise UserError(f"{name} is damaged: its header lacks {missing[0]}")
        if header["tokenizer"] != fit.tokenizer:
            raise UserError(
                f"{name} was written with another tokenizer, that of {header['model']}, so its token ids mean "
                f"nothing to {fit.model}; use a model with that tokenizer, or another store"
            )
        if header["temperature"] != fit.temperature:
            raise UserError(
                f"{name} has log-probs of rollout.temperature={header['temperature']}, and this run's is "
                f"{fit.temperature}; set the same, or use another store"
            )
        return str(header["id"])

    def _fitting(self, record: Record) -> Group:
        fit, group = self._fit, group_of(record)
        if record.get("tokenizer") != fit.tokenizer:  # files can be joined
            raise ValueError("it was written with another tokenizer")
        replies = [sample.trajectory.ids for sample in group.samples]
        for ids in (ids for ids in [group.prompt_ids, *replies] if len(ids)):
            if not 0 <= ids.min() <= ids.max() < fit.vocab:
                raise ValueError(f"it has token {ids.min() if ids.min() < 0 else ids.max()}, which the model lacks")
        if (length := len(group.prompt_ids) + max(map(len, replies))) > fit.context:
            raise ValueError(f"it has {length} tokens, over the model's context of {fit.context}")
        if self._weights not in (None, record.get("weights")):  # its versions are another model's, and say nothing here
            for sample in group.samples:
                sample.trajectory.versions[:] = -1
        return group
