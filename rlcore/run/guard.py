"""Comparing the trainer's log-probs with the engine's, before an update relies on them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlcore.config.schema import Recipe
from rlcore.core.batch import TrainGroup, samples_of
from rlcore.core.errors import OutOfSync
from rlcore.core.trajectory import TokenValues, Trajectory
from rlcore.monitor.console import advise

_DEFAULT_BOUNDS = {"float32": 0.005, "bfloat16": 0.3}
_MIN_TOKENS_OF_A_REPLICA = 200  # with fewer, chance alone would now and then trip one of many replicas
_MIN_TOKENS_AMONG_OLDER = 30  # likewise one of the many steps in which most tokens are of older weights
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # spreads a token's id over all bits of a hash
_AT_THE_START = (
    "They differ from the start. Run `rlcore verify MODEL` with the same settings to see which one is wrong."
)
_LATER = (
    "They agreed before, so the engine may hold stale weights or a stale cache. If the cause is only rounding, raise "
    "rollout.max_logprob_gap. In bf16, too high a learning rate magnifies rounding."
)


def logprob_bound(recipe: Recipe) -> float:
    return recipe.rollout.max_logprob_gap or _DEFAULT_BOUNDS[recipe.model.dtype]


def _allowed_outliers(tokens: int) -> float:
    """A tenth, plus four standard deviations of that count. Always above one.

    A policy that has converged draws few distinct tokens, and chance alone puts a tenth of those past a bf16 bound.
    """
    return 0.1 * tokens + 4 * math.sqrt(0.1 * 0.9 * tokens)


class _Compared(NamedTuple):
    """One sample's log-probs."""

    drawn: Trajectory
    trainer: TokenValues
    version: int
    outliers: NDArray[np.intp]  # the places of the compared tokens whose gap is beyond the bound

    @property
    def places(self) -> NDArray[np.intp]:
        """Of the tokens that are compared: the model's own, of this version, among which it had a choice.

        The only member of a support has a log-prob of 0 under any weights, so it would vouch for a wrong engine.
        """
        drawn = self.drawn
        had_choice = True if drawn.support is None else drawn.support.sizes != 1
        return np.flatnonzero(drawn.mask & (drawn.versions == self.version) & had_choice)

    def gaps(self, places: NDArray[np.intp]) -> TokenValues:
        return np.abs(self.trainer[places] - self.drawn.logprobs[places])


@dataclass(frozen=True)
class LogprobGuard:
    bound: float
    only_warns: bool = False  # a store's groups have no engine whose sync could be wrong

    def check(self, batch: Sequence[TrainGroup], trainers: Mapping[int, TokenValues], version: int) -> float | None:
        """`trainers` has each sample's log-probs under `version`. Returns mean exp(|gap|) of that version's tokens."""
        by_replica: dict[int, list[_Compared]] = defaultdict(list)
        tokens, total, has_older_tokens = 0, 0.0, False
        for sample in (sample for sample in samples_of(batch) if sample.key in trainers):
            has_older_tokens |= sample.stale is not None
            # After a sync the engine has routed the whole sequence anew, but the trainer replays the older routes.
            if any(span.version != version for spans in sample.routes for span in spans):
                continue
            drawn = sample.trajectory
            is_compared = drawn.mask & (drawn.versions == version)
            gaps = np.abs(trainers[sample.key] - drawn.logprobs)
            outliers = np.flatnonzero(is_compared & (gaps > self.bound))
            by_replica[drawn.replica].append(_Compared(drawn, trainers[sample.key], version, outliers))
            gaps = gaps[is_compared]
            tokens, total = tokens + len(gaps), total + float(np.exp(gaps, dtype=np.float64).sum())
        everything = [each for own in by_replica.values() for each in own]
        self._check(everything, "the engine", _MIN_TOKENS_AMONG_OLDER if has_older_tokens else 0)
        if not self.only_warns:  # one wrong replica of many would hide in the whole batch's allowance
            for replica, own in sorted(by_replica.items()):
                self._check(own, f"engine replica {replica}", _MIN_TOKENS_OF_A_REPLICA)
        return total / tokens if tokens else None

    def _check(self, samples: list[_Compared], who: str, min_tokens: int) -> None:
        """Siblings that begin alike repeat a token, and one outlier must not count as several. So all count once."""
        outliers = _count_distinct((each.drawn, each.outliers) for each in samples if len(each.outliers))
        # The tokens of some samples are a lower bound on those of all, and as a rule they already allow enough.
        count = 1
        while outliers > _allowed_outliers(tokens := _count_distinct((s.drawn, s.places) for s in samples[:count])):
            if count >= len(samples):
                return self._fail(samples, who, outliers, tokens) if tokens >= min_tokens else None
            count *= 4

    def _fail(self, samples: list[_Compared], who: str, outliers: int, tokens: int) -> None:
        version = samples[0].version
        if self.only_warns:
            return advise(
                f"the store's log-probs for step {version + 1} are not this policy's, so other weights sampled those "
                "replies; set algorithm.behave_imp_weight_cap=5 to correct for that"
            )
        worst = max(samples, key=lambda each: each.gaps(each.outliers).max(initial=0))
        place = worst.outliers[worst.gaps(worst.outliers).argmax()]
        raise OutOfSync(
            f"{who} and the trainer disagree at step {version + 1}, so its update was not applied.\nFor {outliers} of "
            f"{tokens} tokens, their log-probs differ by more than rollout.max_logprob_gap={self.bound:g}; at most "
            f"{int(_allowed_outliers(tokens))} such tokens are allowed. The median gap is "
            f"{np.median(np.concatenate([each.gaps(each.places) for each in samples])):.3g}.\nThe worst is token "
            f"{worst.drawn.ids[place]} at place {place} of a reply: {worst.drawn.logprobs[place]:.3f} in the engine, "
            f"{worst.trainer[place]:.3f} in the trainer.\n" + (_AT_THE_START if version == 0 else _LATER)
        )


def _count_distinct(selections: Iterable[tuple[Trajectory, NDArray[np.intp]]]) -> int:
    """Tokens are the same if their id, their place and the engine's log-prob are. A 64-bit hash stands for them."""
    keys = [np.zeros(0, np.uint64)]
    for drawn, places in selections:
        place_and_logprob = places.astype(np.uint64) << np.uint64(32) | drawn.logprobs[places].view(np.uint32)
        keys.append(place_and_logprob + drawn.ids[places].astype(np.uint64) * _ODD_MULTIPLIER)
    (joined := np.concatenate(keys)).sort()
    return int(np.count_nonzero(joined[1:] != joined[:-1])) + min(1, len(joined))
