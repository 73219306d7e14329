"""A mixture of experts in the built-in engine: one expert after the other, each on its own tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.kernels.passes import passes_for
from rlcore.layers.decoding import Step, Weights
from rlcore.layers.mixture_of_experts.kind import EXPERT_DOWN, EXPERT_GATE_UP, ROUTER, MixtureOfExperts


class ExpertsDecoder:
    def __init__(self, kind: MixtureOfExperts, weights: Weights) -> None:
        self._kind, self._router = kind, weights.take(ROUTER).float()
        experts = map(weights.at, range(kind.experts))
        self._experts = [(expert.linear(EXPERT_GATE_UP), expert.linear(EXPERT_DOWN)) for expert in experts]

    def __call__(self, hidden: Tensor, _step: Step) -> Tensor:
        kind = self._kind
        weights, chosen = functional.linear(hidden.float(), self._router).softmax(-1).topk(kind.experts_per_token)
        if kind.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        output, counts = torch.zeros_like(hidden), chosen.flatten().bincount().tolist()
        for expert, choices in enumerate(chosen.flatten().argsort(stable=True).split(counts)):
            if len(choices):
                tokens, (gate_and_up, down) = choices // kind.experts_per_token, self._experts[expert]
                inner = passes_for(hidden).gate(gate_and_up(hidden[tokens]), kind.activation)
                output.index_add_(0, tokens, down(inner.mul_(weights.flatten()[choices, None])))
        return output
