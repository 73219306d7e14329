"""Estimates of the KL from the policy to the reference, and the weight that they get."""

import torch
from torch import Tensor

from rlcore.config.schema.learning import AlgorithmConfig


def token_kl(logprobs: Tensor, reference_logprobs: Tensor, config: AlgorithmConfig) -> Tensor:
    gap = logprobs - reference_logprobs
    estimator = config.kl_estimator or ("k1" if config.kl_in == "reward" else "k3")
    if estimator == "k1":
        return gap
    return gap.square() / 2 if estimator == "k2" else torch.expm1(-gap) + gap


def adapted(coefficient: float, reply_kl: float, samples: int, config: AlgorithmConfig) -> float:
    """The next step's coefficient, by the proportional controller of Ziegler et al. (2019)."""
    if config.kl_target is None:
        return coefficient
    error = min(max(reply_kl / config.kl_target - 1, -0.2), 0.2)
    return coefficient * (1 + error * samples / config.kl_horizon)
