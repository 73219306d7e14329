"""Which experts a token goes to. The trainer and the built-in engine share it, and both compute it in fp32."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlcore.layers.mixture_of_experts.kind import MixtureOfExperts, SigmoidRouting


class Routes(NamedTuple):
    experts: Tensor  # [tokens, experts_per_token]
    weights: Tensor  # likewise: the factors on those experts' outputs
    scores: Tensor  # [tokens, experts]


def route(
    kind: MixtureOfExperts, hidden: Tensor, router: Tensor, bias: Tensor | None, given: Tensor | None = None
) -> Routes:
    """`given` [tokens, experts_per_token] replaces the choice, except where it is -1. The weights are this router's."""
    logits = hidden.float() @ router.float().T
    scores = logits.sigmoid() if kind.sigmoid else logits.softmax(-1)
    ranks = scores.detach() if bias is None else scores.detach() + bias
    if kind.sigmoid and kind.sigmoid.groups_per_token < kind.sigmoid.groups:
        ranks = _within_best_groups(ranks, kind.sigmoid)
    experts = ranks.topk(kind.experts_per_token).indices
    if given is not None:
        experts = experts.where(given < 0, given.long())
    weights = scores.gather(1, experts)
    if kind.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # sigmoids may all be 0
    return Routes(experts, weights * kind.sigmoid.scale if kind.sigmoid else weights, scores)


def _within_best_groups(ranks: Tensor, routing: SigmoidRouting) -> Tensor:
    by_group = ranks.unflatten(1, (routing.groups, -1))
    of_groups = by_group.topk(2).values.sum(-1)
    closed = torch.full_like(of_groups, -torch.inf).scatter_(1, of_groups.topk(routing.groups_per_token).indices, 0)
    return (by_group + closed.unsqueeze(-1)).flatten(1)
