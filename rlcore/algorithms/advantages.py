"""Advantage estimators. Each sees the whole batch, before it is split over ranks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlcore.core.batch import TrainGroup, TrainSample
from rlcore.core.trajectory import Group


def group_relative(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """(reward - mean) / (sample standard deviation + 1e-6), for the rewards [samples] of one group."""
    # The mean of equal numbers can differ from them by rounding, which the division would magnify.
    if (rewards == rewards[0]).all():
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


def grpo(groups: Sequence[Group]) -> list[TrainGroup]:
    """Give every token its sample's advantage. A sample whose reward failed leaves the baseline and the batch."""
    batch, key = [], 0
    for group in groups:
        scored = [(sample.trajectory, sample.score.reward) for sample in group.samples if sample.score]
        if not scored:
            continue
        advantages = group_relative(np.array([reward for _, reward in scored], dtype=np.float64))
        samples = []
        for (trajectory, _), advantage in zip(scored, advantages, strict=True):
            samples.append(TrainSample(key, trajectory, np.full(len(trajectory.ids), advantage, dtype=np.float32)))
            key += 1
        batch.append(TrainGroup(group.prompt_ids, tuple(samples)))
    return batch
