"""The gated MLP in the built-in engine."""

from rlcore.kernels.passes import passes_for
from rlcore.layers.decoding import Forward, Weights
from rlcore.layers.gated_mlp.kind import DOWN, GATE_UP, GatedMlp


def gated_mlp_decoder(kind: GatedMlp, weights: Weights) -> Forward:
    gate_and_up, down = weights.linear(GATE_UP), weights.linear(DOWN)
    return lambda hidden, _step: down(passes_for(hidden).gate(gate_and_up(hidden), kind.activation))
