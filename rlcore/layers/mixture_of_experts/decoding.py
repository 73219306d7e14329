"""A mixture of experts in the built-in engine: one expert after the other, each on its own tokens."""

import torch
from torch import Tensor

from rlcore.kernels.passes import passes_for
from rlcore.layers.decoding import Function, Step, Weights, linear
from rlcore.layers.mixture_of_experts.kind import (
    EXPERT_DOWN,
    EXPERT_GATE_UP,
    ROUTER,
    ROUTER_BIAS,
    SHARED_DOWN,
    SHARED_GATE,
    SHARED_GATE_UP,
    MixtureOfExperts,
)
from rlcore.layers.mixture_of_experts.routing import route


class ExpertsDecoder:
    def __init__(self, kind: MixtureOfExperts, weights: Weights) -> None:
        self._kind, self._router = kind, weights.take(ROUTER).float()
        self._bias = weights.take(ROUTER_BIAS) if kind.sigmoid else None
        experts = map(weights.at, range(kind.experts))
        self._experts = [(expert.linear(EXPERT_GATE_UP), expert.linear(EXPERT_DOWN)) for expert in experts]
        self._shared = _shared_expert(kind, weights) if kind.shared_ffn else torch.zeros_like

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        kind = self._kind
        chosen, weights, _ = route(kind, hidden, self._router, self._bias)
        if step.experts is not None:
            step.experts.append(chosen)
        output, counts = self._shared(hidden), chosen.flatten().bincount().tolist()
        for expert, choices in enumerate(chosen.flatten().argsort(stable=True).split(counts)):
            if len(choices):
                tokens, (gate_and_up, down) = choices // kind.experts_per_token, self._experts[expert]
                inner = passes_for(hidden).gate(gate_and_up(hidden[tokens]), kind.activation)
                output.index_add_(0, tokens, down(inner.mul_(weights.flatten()[choices, None])))
        return output


def _shared_expert(kind: MixtureOfExperts, weights: Weights) -> Function:
    gate_and_up, down = weights.linear(SHARED_GATE_UP), weights.linear(SHARED_DOWN)
    output_gate = linear(weights.take(SHARED_GATE)) if kind.shared_gate else None

    def forward(hidden: Tensor) -> Tensor:
        output = down(passes_for(hidden).gate(gate_and_up(hidden), kind.activation))
        return output.mul_(output_gate(hidden).sigmoid()) if output_gate else output

    return forward
