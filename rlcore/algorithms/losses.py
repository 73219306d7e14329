"""Losses, per token. The trainer sums them and divides by the mini-batch's count of scored tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.config.schema import AlgorithmConfig


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Each tensor is fp32 of shape [scored tokens]."""

    logprobs: Tensor  # under the weights being trained
    entropy: Tensor
    old_logprobs: Tensor  # under the weights at the step's start
    engine_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None


@dataclass(frozen=True)
class TokenLoss:
    loss: Tensor  # [scored tokens]
    metrics: dict[str, Tensor]  # each [scored tokens]; logged as a mean


Loss = Callable[[LossInputs, AlgorithmConfig], TokenLoss]


def clipped_policy_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    """-min(r * A, clip(r) * A), plus `kl_coef` times the k3 estimate of the KL to the reference."""
    ratio = torch.exp(inputs.logprobs - inputs.old_logprobs)
    unclipped = ratio * inputs.advantages
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * inputs.advantages
    is_clipped = clipped < unclipped
    loss = -torch.where(is_clipped, clipped, unclipped)
    metrics = {
        "entropy": inputs.entropy,
        "clip_ratio": is_clipped,
        "importance_weight": ratio,
        "importance_weight/outside": (ratio < 0.5) | (ratio > 2),
    }
    if inputs.reference_logprobs is not None:
        log_ratio = inputs.reference_logprobs - inputs.logprobs
        metrics["kl"] = torch.expm1(log_ratio) - log_ratio
        loss = loss + config.kl_coef * metrics["kl"]
    return TokenLoss(loss, metrics)
