"""Correcting a policy loss for the gap between the trainer's policy and the one that drew the tokens.

A token's ratio is its probability in the trainer before the update, over its probability in the engine. It differs
from 1 for a stale token, which older weights drew. In bf16 it also does so for a fresh token, because the trainer and
the engine round differently, and may choose different experts.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.algorithms.formula import Formula
from rlcore.config.schema import Recipe
from rlcore.config.schema.learning import STALE_WEIGHT_CAP


@dataclass(frozen=True)
class Cap:
    """A token's weight is its ratio, up to `limit`."""

    limit: float
    above: float  # the weight of a token whose ratio is larger: the limit clamps it, and 0 drops the token


@dataclass(frozen=True)
class ImportanceWeights:
    """The rule for each kind of token. None gives it a weight of 1."""

    fresh: Cap | None = None
    stale: Cap | None = None

    @classmethod
    def of(cls, recipe: Recipe, policy_loss: Formula) -> "ImportanceWeights":
        config = recipe.algorithm
        if config.behave_imp_weight_mode == "none":
            return cls()
        limit = config.behave_imp_weight_cap or STALE_WEIGHT_CAP
        cap = Cap(limit, limit if config.behave_imp_weight_mode == "clamp" else 0.0)
        if config.behave_imp_weight_cap:
            return cls(fresh=cap, stale=cap)
        if "engine_logprobs" in policy_loss.names:  # such a loss makes its own correction
            return cls()
        clamp = config.fresh_imp_weight_clamp if recipe.model.dtype == "bfloat16" else None
        return cls(fresh=Cap(clamp, clamp) if clamp else None, stale=cap)

    def __call__(self, ratios: Tensor, is_stale: Tensor | None) -> Tensor:
        """Each token's weight. `is_stale` is None where all tokens are fresh."""
        fresh = _weights(ratios, self.fresh)
        return fresh if is_stale is None else torch.where(is_stale > 0, _weights(ratios, self.stale), fresh)


def _weights(ratios: Tensor, cap: Cap | None) -> Tensor:
    return torch.where(ratios > cap.limit, cap.above, ratios) if cap else torch.ones_like(ratios)
