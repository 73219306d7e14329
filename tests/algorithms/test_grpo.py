import math
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

from rlcore.algorithms.advantages import group_relative, grpo
from rlcore.algorithms.losses import LossInputs, clipped_policy_loss
from rlcore.algorithms.schedules import learning_rate
from rlcore.config.schema import AlgorithmConfig, OptimConfig
from tests.support.records import scored_group


def test_advantages_follow_their_definition():
    rewards = [0.0, 1.0, 1.0, -2.5]
    expected = [(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]
    assert group_relative(np.array(rewards)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 7, [3.0]])
def test_a_constant_group_has_exact_zeros(rewards):
    assert group_relative(np.array(rewards)).tolist() == [0.0] * len(rewards)


def test_groups_with_the_same_prompt_keep_their_own_baselines():
    first, second = grpo([scored_group(0, [0, 1]), scored_group(1, [5, 5])])
    assert [sample.advantages[0] for sample in first.samples] == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-5)
    assert not any(sample.advantages.any() for sample in second.samples)
    assert [sample.key for sample in first.samples + second.samples] == [0, 1, 2, 3]


def test_a_failed_reward_leaves_the_baseline_and_the_batch():
    (with_failure,), (without,) = (
        grpo([scored_group(0, [0, None, 1]), scored_group(1, [None])]),
        grpo([scored_group(0, [0, 1])]),
    )
    assert [sample.advantages.tolist() for sample in with_failure.samples] == [
        sample.advantages.tolist() for sample in without.samples
    ]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.0, 2, -2, -2), (1.5, 2, -2.6, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.8, 0), (1.25, 2, -2.5, -2.5)],
)
def test_clipping(ratio, advantage, loss, slope):
    logprobs, zero = torch.tensor([math.log(ratio)], requires_grad=True), torch.zeros(1)
    inputs = LossInputs(logprobs, zero, zero, zero, zero + advantage, None)
    result = clipped_policy_loss(inputs, AlgorithmConfig(clip_low=0.1, clip_high=0.3))
    result.loss.backward()
    assert (result.loss.item(), logprobs.grad.item()) == pytest.approx((loss, slope))
    assert result.metrics["clip_ratio"].item() == (slope == 0)


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("constant", 2, [0.5, 1, 1, 1]),
        ("constant", 8, [0.125, 0.25, 0.375, 0.5]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("linear", 2, [0.5, 1, 1, 0.5]),
        ("linear", 4, [0.25, 0.5, 0.75, 1]),
        ("cosine", 1, [1, 1, 0.75, 0.25]),
    ],
)
def test_schedule(schedule, warmup, rates):
    config = OptimConfig(lr=1.0, schedule=schedule, warmup_steps=warmup)
    assert [learning_rate(config, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates)
