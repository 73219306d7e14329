"""The tensors and the cost of a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rlcore.core.layout import Layout
from rlcore.kernels.cases import Activation, Case, Gate
from rlcore.layers.kind import Activations, FeedForward, MicroBatchShape, SplitSize
from rlcore.layers.tensors import LAYERS, TensorRule, column_parallel_rules, row_parallel_rules

if TYPE_CHECKING:
    from rlcore.layers.decoding import Forward, Weights
    from rlcore.layers.training import Modules, SublayerSpec

# Megatron's keys.
ROUTER = LAYERS + "mlp.router.weight"
EXPERT_GATE_UP = LAYERS + "mlp.experts.experts.linear_fc1"
EXPERT_DOWN = LAYERS + "mlp.experts.experts.linear_fc2"


class ExpertNames(NamedTuple):
    """The Hugging Face modules. All but the router's hold {expert}."""

    router: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(FeedForward):
    """A softmax router sends each token to `experts_per_token` of `experts` gated MLPs without biases."""

    ffn: int  # of one expert
    activation: Activation
    renormalize: bool  # the chosen experts' probabilities are scaled to a sum of 1
    names: ExpertNames

    def tensors(self) -> Iterator[TensorRule]:
        names = self.names
        yield TensorRule(ROUTER, {f"{names.router}.weight": (self.experts, self.hidden)})
        for rule in [
            *column_parallel_rules(EXPERT_GATE_UP, {names.gate: self.ffn, names.up: self.ffn}, self.hidden),
            *row_parallel_rules(EXPERT_DOWN, names.down, self.hidden, self.ffn),
        ]:
            yield replace(rule, experts=self.experts)

    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize("ep", self.experts, "experts"), SplitSize("expert_tp", self.ffn, "channels of an expert")]

    def flops(self, tokens: int, attended: int) -> int:
        return 2 * tokens * self.hidden * (self.experts + 3 * self.experts_per_token * self.ffn)

    def gpu_activations(self, batch: MicroBatchShape) -> Activations:
        layout, itemsize = batch.layout, batch.itemsize
        # With an even load, a rank's experts get as many tokens as it sends, times their own TP.
        rows = batch.tokens / layout.tp * self.experts_per_token * layout.expert_tp
        width = itemsize * self.ffn / layout.expert_tp
        inputs, inner = rows * itemsize * self.hidden, rows * width
        router = batch.tokens / layout.tp * ((4 - itemsize) * self.hidden + 6 * self.experts)
        stacked = self.experts / layout.ep * width * self.hidden  # a copy of one matrix of each of the rank's experts
        returning = (6 if layout.expert_tp > 1 else 4) * inputs  # with TP, the experts' outputs are summed in fp32
        return Activations(inputs + 4 * inner + router, max(returning + stacked, inputs + 2 * stacked))

    def cpu_activations(self, batch: MicroBatchShape) -> Activations:
        routed = batch.itemsize * (2 * self.hidden * batch.layout.expert_tp + 5 * self.ffn)
        router = 4 * (self.hidden + 3 * self.experts)
        return Activations(batch.tokens * (self.experts_per_token * routed + router) / batch.layout.tp)

    def kernel_cases(self, layout: Layout) -> list[Case]:
        return [Gate(self.ffn // layout.expert_tp, self.activation)]

    def megatron_settings(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.experts,
            "moe_ffn_hidden_size": self.ffn,
            "moe_router_topk": self.experts_per_token,
            "moe_router_pre_softmax": not self.renormalize,
            "moe_router_dtype": "fp32",
        }

    def megatron_spec(self, modules: "Modules") -> "SublayerSpec":
        from rlcore.layers.mixture_of_experts.training import experts_spec

        return experts_spec(self)

    def decoder(self, weights: "Weights") -> "Forward":
        from rlcore.layers.mixture_of_experts.decoding import ExpertsDecoder

        return ExpertsDecoder(self, weights)

    def vllm_cpu_obstacle(self) -> str | None:
        if self.hidden % 32 == 0:
            return None
        return f"vLLM has no CPU kernel for experts with this model's hidden size of {self.hidden}"

    def tiny_config(self) -> dict[str, Any]:
        return {"num_experts": 4, "num_experts_per_tok": min(2, self.experts_per_token), "moe_intermediate_size": 64}
