"""From the scores of a rollout to the rewards that are optimised."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rlcore.config.schema.learning import AlgorithmConfig
from rlcore.core.batch import TrainGroup, TrainSample
from rlcore.core.trajectory import Group, Sample


def shaped_batch(
    groups: Sequence[Group], config: AlgorithmConfig, max_new_tokens: int
) -> tuple[list[TrainGroup], list[float]]:
    """The samples to train on, and the reward of each, by its key. A sample without a score is left out."""
    batch: list[TrainGroup] = []
    rewards: list[float] = []
    for group in groups:
        samples = []
        for sample in group.samples:
            if sample.score and is_trained_on(sample):
                length = min(_longest_turn(sample.trajectory.mask), max_new_tokens)
                samples.append(TrainSample(len(rewards), sample.trajectory))
                rewards.append(shaped_reward(sample.score.reward, length, config, max_new_tokens))
        if samples:
            batch.append(TrainGroup(group.prompt_ids, tuple(samples)))
    return batch, rewards


def is_trained_on(sample: Sample) -> bool:
    return sample.score is not None and sample.trajectory.scored > 0


def _longest_turn(mask: NDArray[np.bool_]) -> int:
    """`rollout.max_new_tokens` limits each turn, not their sum."""
    return int(np.diff(np.flatnonzero(~np.concatenate([[False], mask, [False]]))).max()) - 1


def shaped_reward(score: float, length: int, config: AlgorithmConfig, max_new_tokens: int) -> float:
    """DAPO's overlong penalty grows evenly over the last tokens before the limit. Then come scale and clip."""
    if ramp := config.overlong_tokens or max_new_tokens // 5:
        score -= config.overlong_penalty * max(0, length - (max_new_tokens - ramp)) / ramp
    bound = config.reward_clip or np.inf
    return min(max(score * config.reward_scale, -bound), bound)
