"""Comparing the trainer's log-probs with the engine's, before an update relies on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlcore.core.batch import TrainGroup
from rlcore.core.errors import RunError
from rlcore.core.trajectory import TokenValues

DEFAULT_BOUNDS = {"float32": 0.005, "bfloat16": 0.3}


def typical_gap(gaps: TokenValues) -> float:
    """The 90th percentile, but never the largest of several: one outlier cannot move it."""
    return float(np.sort(gaps)[::-1][min(max(1, len(gaps) // 10), len(gaps) - 1)])


@dataclass(frozen=True)
class LogprobGuard:
    bound: float

    def check(self, batch: Sequence[TrainGroup], trainers: Mapping[int, TokenValues], version: int) -> float:
        """`trainers` holds each sample's log-probs under the weights of `version`. Returns mean exp(|gap|)."""
        samples = [sample for group in batch for sample in group.samples if sample.key in trainers]
        columns = [
            (trainers[sample.key], (drawn := sample.trajectory).logprobs, drawn.ids, np.arange(len(drawn.ids)))
            for sample in samples
        ]
        current = np.concatenate([each.trajectory.mask & (each.trajectory.versions == version) for each in samples])
        trainer, engine, ids, places = (np.concatenate(column)[current] for column in zip(*columns, strict=True))
        gaps = np.abs(trainer - engine)
        if len(gaps) > 1 and typical_gap(gaps) > self.bound:
            worst = gaps.argmax()
            raise RunError(
                f"the engine and the trainer disagree at step {version + 1}, so its update was not applied.\n"
                f"For {(gaps > self.bound).sum()} of {len(gaps)} tokens, their log-probs differ by more than "
                f"rollout.max_logprob_gap={self.bound:g}; the 90th percentile is {typical_gap(gaps):.3g}.\n"
                f"The worst is token {ids[worst]} at place {places[worst]} of a reply: "
                f"{engine[worst]:.3f} in the engine, {trainer[worst]:.3f} in the trainer.\n"
                + (_AT_THE_START if version == 0 else _LATER)
            )
        return float(np.exp(gaps.astype(np.float64)).mean()) if len(gaps) else 1.0


_AT_THE_START = "They differ from the start: `rlcore verify MODEL` with the same settings shows which one is wrong."
_LATER = "They agreed before: the engine may hold stale weights or a stale cache. For rounding, raise the bound."
