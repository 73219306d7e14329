"""Comparing the trainer's log-probs with the engine's, before an update relies on them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlcore.config.schema import Recipe
from rlcore.core.batch import TrainGroup
from rlcore.core.errors import OutOfSync
from rlcore.core.trajectory import TokenValues, Trajectory
from rlcore.monitor.console import warn

_DEFAULT_BOUNDS = {"float32": 0.005, "bfloat16": 0.3}
_MIN_TOKENS_OF_A_REPLICA = 200  # with fewer, chance alone would now and then trip one of many replicas
_MIN_TOKENS_OF_A_REMNANT = 30  # likewise one of the many steps in which most tokens are older
_AT_THE_START = "They differ from the start: `rlcore verify MODEL` with the same settings shows which one is wrong."
_LATER = (
    "They agreed before: the engine may hold stale weights or a stale cache. For rounding, raise the bound; "
    "in bf16, too high a learning rate magnifies it."
)


def logprob_bound(recipe: Recipe) -> float:
    return recipe.rollout.max_logprob_gap or _DEFAULT_BOUNDS[recipe.model.dtype]


def _allowed_outliers(tokens: int) -> float:
    """A tenth, plus four standard deviations of that count. Always above one.

    A policy that has converged draws few distinct tokens, and chance alone puts a tenth of those past a bf16 bound.
    """
    return 0.1 * tokens + 4 * math.sqrt(0.1 * 0.9 * tokens)


@dataclass(frozen=True)
class LogprobGuard:
    bound: float
    only_warns: bool = False  # a store's groups have no engine whose sync could be wrong

    def check(self, batch: Sequence[TrainGroup], trainers: Mapping[int, TokenValues], version: int) -> float | None:
        """`trainers` has each sample's log-probs under `version`. Returns mean exp(|gap|) of that version's tokens."""
        samples = [sample for group in batch for sample in group.samples if sample.key in trainers]
        tokens = np.concatenate([_tokens(each.trajectory, trainers[each.key], version) for each in samples])
        is_a_remnant = any(each.stale is not None for each in samples)
        self._check(tokens, "the engine", version, _MIN_TOKENS_OF_A_REMNANT * is_a_remnant)
        for replica in (
            () if self.only_warns else np.unique(tokens["replica"])
        ):  # one of many would hide in the whole batch's allowance
            own = tokens[tokens["replica"] == replica]
            self._check(own, f"engine replica {replica}", version, _MIN_TOKENS_OF_A_REPLICA)
        return float(np.exp(tokens["gap"].astype(np.float64)).mean()) if len(tokens) else None

    def _check(self, tokens: NDArray[np.void], who: str, version: int, min_tokens: int = 0) -> None:
        # Siblings that begin alike repeat a token, and one outlier must not count as several.
        tokens = tokens[np.unique(tokens[["id", "place", "engine"]], return_index=True)[1]]
        gaps = tokens["gap"]
        outliers, allowed = (gaps > self.bound).sum(), _allowed_outliers(len(gaps))
        if len(gaps) >= min_tokens and outliers > allowed:
            if self.only_warns:
                return warn(
                    f"the store's log-probs for step {version + 1} are not this policy's, so other weights drew them; "
                    "algorithm.behave_imp_weight_cap=5 corrects for that"
                )
            worst = tokens[gaps.argmax()]
            raise OutOfSync(
                f"{who} and the trainer disagree at step {version + 1}, so its update was not applied.\n"
                f"For {outliers} of {len(gaps)} tokens, their log-probs differ by more than "
                f"rollout.max_logprob_gap={self.bound:g}; at most {int(allowed)} may. "
                f"The median gap is {np.median(gaps):.3g}.\n"
                f"The worst is token {worst['id']} at place {worst['place']} of a reply: "
                f"{worst['engine']:.3f} in the engine, {worst['trainer']:.3f} in the trainer.\n"
                + (_AT_THE_START if version == 0 else _LATER)
            )


def _tokens(drawn: Trajectory, trainer: TokenValues, version: int) -> NDArray[np.void]:
    """A row for each of the model's own tokens of this version."""
    columns = {
        "id": drawn.ids,
        "place": np.arange(len(drawn.ids)),
        "replica": np.full(len(drawn.ids), drawn.replica),
        "engine": drawn.logprobs,
        "trainer": trainer,
        "gap": np.abs(trainer - drawn.logprobs),
    }
    rows: NDArray[np.void] = np.rec.fromarrays(list(columns.values()), formats=None, names=list(columns))
    return rows[drawn.mask & (drawn.versions == version)]
