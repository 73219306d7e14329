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
ROUTER_BIAS = LAYERS + "mlp.router.expert_bias"
SHARED_GATE_UP = LAYERS + "mlp.shared_experts.linear_fc1"
SHARED_DOWN = LAYERS + "mlp.shared_experts.linear_fc2"
SHARED_GATE = LAYERS + "mlp.shared_experts.gate_weight"


class ExpertNames(NamedTuple):
    """The Hugging Face modules. `gate`, `up` and `down` hold {expert}."""

    router: str
    gate: str
    up: str
    down: str
    shared: str
    shared_gate: str


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's router. A fixed bias on the scores changes which experts are chosen, but not their weights."""

    groups: int  # the number of groups of neighbouring experts, ranked by the sum of their two best scores
    groups_per_token: int  # a token's experts are all chosen from this many of the best groups
    scale: float  # multiplies the chosen experts' weights


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(FeedForward):
    """A router sends each token to `experts_per_token` of `experts` gated MLPs without biases."""

    ffn: int  # of one expert
    activation: Activation
    renormalize: bool  # the chosen experts' probabilities are scaled to a sum of 1
    sigmoid: SigmoidRouting | None  # in place of a softmax
    shared_ffn: int  # the channels of one more MLP, which every token passes; 0 for none
    shared_gate: bool  # a sigmoid of the token scales that MLP's output
    takes_adapters: bool  # else LoRA leaves the routed experts alone
    names: ExpertNames

    def tensors(self) -> Iterator[TensorRule]:
        names = self.names
        yield TensorRule(ROUTER, {f"{names.router}.weight": (self.experts, self.hidden)})
        if self.sigmoid:
            yield TensorRule(ROUTER_BIAS, {f"{names.router}.e_score_correction_bias": (self.experts,)}, fixed=True)
        if self.shared_ffn:
            widths = {f"{names.shared}.{name}_proj": self.shared_ffn for name in ("gate", "up")}
            yield from column_parallel_rules(SHARED_GATE_UP, widths, self.hidden)
            yield from row_parallel_rules(SHARED_DOWN, f"{names.shared}.down_proj", self.hidden, self.shared_ffn)
        if self.shared_gate:
            yield TensorRule(SHARED_GATE, {f"{names.shared_gate}.weight": (1, self.hidden)})
        (gate_up,) = column_parallel_rules(EXPERT_GATE_UP, {names.gate: self.ffn, names.up: self.ffn}, self.hidden)
        (down,) = row_parallel_rules(EXPERT_DOWN, names.down, self.hidden, self.ffn)
        container = names.gate.partition("{expert}")[0]
        for rule, name in [(gate_up, "gate_up_proj"), (down, "down_proj")]:
            linear = rule.linear if self.takes_adapters else None
            yield replace(rule, experts=self.experts, stacked=container + name, linear=linear)

    def split_sizes(self) -> list[SplitSize]:
        sizes = [SplitSize("ep", self.experts, "experts"), SplitSize("expert_tp", self.ffn, "channels of an expert")]
        return [*sizes, SplitSize("tp", self.shared_ffn, "channels of the shared expert")] if self.shared_ffn else sizes

    def flops(self, tokens: int, attended: int) -> int:
        return 2 * tokens * self.hidden * (self.experts + 3 * (self.experts_per_token * self.ffn + self.shared_ffn))

    def gpu_activations(self, batch: MicroBatchShape) -> Activations:
        layout, itemsize = batch.layout, batch.itemsize
        # With an even load, a rank's experts get as many tokens as it sends, times their own TP.
        rows = batch.tokens / layout.tp * self.experts_per_token * layout.expert_tp
        width = itemsize * self.ffn / layout.expert_tp
        inputs, inner = rows * itemsize * self.hidden, rows * width
        router = batch.tokens / layout.tp * ((4 - itemsize) * self.hidden + 6 * self.experts)
        # DDP gets a placeholder for the gradient of each stack of weights. Gate and up make the larger one.
        placeholder = 0 if batch.has_lora else self.experts / layout.ep * 2 * width * self.hidden
        returning = (6 if layout.expert_tp > 1 else 4) * inputs  # with TP, the experts' outputs are summed in fp32
        kept = inputs + 4 * inner + router + self._shared_activations(batch)
        return Activations(kept, max(returning, inputs + placeholder), self._recomputable(batch))

    def cpu_activations(self, batch: MicroBatchShape) -> Activations:
        routed = batch.itemsize * (2 * self.hidden * batch.layout.expert_tp + 5 * self.ffn)
        router = 4 * (self.hidden + 3 * self.experts)
        kept = batch.tokens * (self.experts_per_token * routed + router) / batch.layout.tp
        return Activations(kept + self._shared_activations(batch), 0, self._recomputable(batch))

    def _recomputable(self, batch: MicroBatchShape) -> float:
        """The activations' results, with and without the router's weights, and what fp32 adds to the router's input."""
        inner = batch.itemsize * (2 * self.experts_per_token * self.ffn + self.shared_ffn)
        router = (4 - batch.itemsize) * self.hidden
        return batch.tokens * (inner + router) / batch.layout.tp

    def _shared_activations(self, batch: MicroBatchShape) -> float:
        inner = batch.itemsize * self.shared_ffn / batch.layout.tp
        return batch.tokens * (3 * inner + self.shared_gate * batch.hidden_bytes)

    def kernel_cases(self, layout: Layout) -> list[Case]:
        widths = [self.ffn // layout.expert_tp, self.shared_ffn // layout.tp]
        return [Gate(width, self.activation) for width in widths if width]

    def megatron_settings(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.experts,
            "moe_ffn_hidden_size": self.ffn,
            "moe_router_topk": self.experts_per_token,
            "moe_router_pre_softmax": not self.renormalize,
            "moe_router_dtype": "fp32",
            "moe_shared_expert_intermediate_size": self.shared_ffn or None,
            "moe_shared_expert_gate": self.shared_gate,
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
        sizes = {"num_experts_per_tok": min(2, self.experts_per_token), "moe_intermediate_size": 64}
        if self.sigmoid:  # DeepSeek's names
            return sizes | {"n_routed_experts": 4, "n_group": min(2, self.sigmoid.groups), "topk_group": 1}
        return sizes | {"num_experts": 4} | ({"shared_expert_intermediate_size": 64} if self.shared_ffn else {})
