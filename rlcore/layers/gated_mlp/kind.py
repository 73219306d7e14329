"""The tensors and the cost of the dense gated MLP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rlcore.core.layout import Layout
from rlcore.kernels.cases import Activation, Case, Gate
from rlcore.layers.kind import Activations, FeedForward, MicroBatchShape, SplitSize
from rlcore.layers.tensors import LAYERS, OUTPUT_NORM, TensorRule, column_parallel_rules, norm_rule, row_parallel_rules

if TYPE_CHECKING:
    from rlcore.layers.decoding import Forward, Weights
    from rlcore.layers.training import Modules, SublayerSpec

# Megatron's keys.
GATE_UP = LAYERS + "mlp.linear_fc1"
DOWN = LAYERS + "mlp.linear_fc2"


class MlpNames(NamedTuple):
    """The Hugging Face modules."""

    gate: str
    up: str
    down: str
    output_norm: str


@dataclass(frozen=True, kw_only=True)
class GatedMlp(FeedForward):
    """down(activation(gate(x)) * up(x))"""

    ffn: int
    activation: Activation
    bias: bool
    names: MlpNames

    def tensors(self) -> Iterator[TensorRule]:
        names = self.names
        yield from column_parallel_rules(GATE_UP, {names.gate: self.ffn, names.up: self.ffn}, self.hidden, self.bias)
        yield from row_parallel_rules(DOWN, names.down, self.hidden, self.ffn, self.bias)
        if self.output_norm:
            yield norm_rule(DOWN + OUTPUT_NORM, names.output_norm, self.hidden)

    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize("tp", self.ffn, "MLP channels")]

    def flops(self, tokens: int, attended: int) -> int:
        return 2 * tokens * self.hidden * 3 * self.ffn

    def gpu_activations(self, batch: MicroBatchShape) -> Activations:
        width = batch.itemsize * self.ffn / batch.layout.tp
        placeholder = 0 if batch.has_lora else 2 * width * self.hidden  # for DDP, in place of the weight's gradient
        inner = batch.tokens * width
        return Activations(3 * inner, max(2 * inner, placeholder - inner + batch.tokens * batch.hidden_bytes), inner)

    def cpu_activations(self, batch: MicroBatchShape) -> Activations:
        return self.gpu_activations(batch)._replace(working=0)

    def kernel_cases(self, layout: Layout) -> list[Case]:
        return [Gate(self.ffn // layout.tp, self.activation)]

    def megatron_settings(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.ffn, "add_bias_linear": self.bias}

    def megatron_spec(self, modules: "Modules") -> "SublayerSpec":
        from rlcore.layers.gated_mlp.training import gated_mlp_spec

        return gated_mlp_spec(self, modules)

    def decoder(self, weights: "Weights") -> "Forward":
        from rlcore.layers.gated_mlp.decoding import gated_mlp_decoder

        return gated_mlp_decoder(self, weights)
