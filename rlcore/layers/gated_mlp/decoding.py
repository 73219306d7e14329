"""The gated MLP in the built-in engine."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from rlcore.kernels.cases import Activation
from rlcore.layers.decoding import Forward, Function, Weights
from rlcore.layers.gated_mlp.kind import DOWN, GATE_UP, GatedMlp

_ACTIVATIONS: dict[Activation, Function] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def gated_mlp_decoder(kind: GatedMlp, weights: Weights) -> Forward:
    gate_and_up, down = weights.linear(GATE_UP), weights.linear(DOWN)
    return lambda hidden, _step: down(gated(gate_and_up(hidden), kind.activation))


def gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    """[tokens, 2 * ffn] to [tokens, ffn]."""
    gate, up = gate_and_up.chunk(2, dim=1)
    return _ACTIVATIONS[activation](gate).mul_(up)
