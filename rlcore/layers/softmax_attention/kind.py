"""The tensors and the cost of softmax attention."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rlcore.core.layout import Layout
from rlcore.kernels.cases import Attention, Case, Rotation
from rlcore.layers.kind import Activations, CacheShape, MicroBatchShape, Mixer, SplitSize
from rlcore.layers.rope import Rope
from rlcore.layers.tensors import LAYERS, OUTPUT_NORM, TensorRule, column_parallel_rules, norm_rule, row_parallel_rules

if TYPE_CHECKING:
    from rlcore.layers.decoding import Forward, Weights
    from rlcore.layers.training import Modules, SublayerSpec

# Megatron's keys.
QKV = LAYERS + "self_attention.linear_qkv"
QUERY_NORM = LAYERS + "self_attention.q_layernorm.weight"
KEY_NORM = LAYERS + "self_attention.k_layernorm.weight"
ATTENTION_OUT = LAYERS + "self_attention.linear_proj"

_VLLM_CPU_HEAD_SIZES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)


class AttentionNames(NamedTuple):
    """The Hugging Face modules."""

    query: str
    key: str
    value: str
    query_norm: str
    key_norm: str
    output: str
    output_norm: str


@dataclass(frozen=True, kw_only=True)
class SoftmaxAttention(Mixer):
    splits_context: ClassVar[bool] = True

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None  # a token sees this many positions, its own included
    scale: float  # of the scores
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool  # each head's query and key are normed before RoPE
    gated: bool  # each head's query is followed by a gate, whose sigmoid scales the head's output
    names: AttentionNames

    @property
    def layer_type(self) -> str:
        return "sliding_attention" if self.window else "full_attention"

    def tensors(self) -> Iterator[TensorRule]:
        names, query, key = self.names, self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {names.query: query * (1 + self.gated), names.key: key, names.value: key}
        yield from column_parallel_rules(QKV, widths, self.hidden, self.qkv_bias, interleave=self.kv_heads)
        if self.qk_norm:
            yield norm_rule(QUERY_NORM, names.query_norm, self.head_dim)
            yield norm_rule(KEY_NORM, names.key_norm, self.head_dim)
        yield from row_parallel_rules(ATTENTION_OUT, names.output, self.hidden, query, self.output_bias)
        if self.output_norm:
            yield norm_rule(ATTENTION_OUT + OUTPUT_NORM, names.output_norm, self.hidden)

    def split_sizes(self) -> list[SplitSize]:
        return [
            SplitSize("tp", self.heads, "attention heads"),
            SplitSize("tp", self.kv_heads, "key-value heads", may_replicate=True, channels=self.head_dim),
        ]

    def on_a_rank(self, tp: int) -> "SoftmaxAttention":
        """With the heads of one TP rank. If there are more ranks than KV heads, several attend with the same one."""
        return replace(self, heads=self.heads // tp, kv_heads=max(1, self.kv_heads // tp))

    def flops(self, tokens: int, attended: int) -> int:
        projections = tokens * self.hidden * ((2 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_dim
        pairs = min(attended, tokens * self.window) if self.window else attended
        return 2 * (projections + pairs * 2 * self.heads * self.head_dim)

    def cache_shape(self, tp: int = 1) -> CacheShape:
        return CacheShape(per_token=(2, self.on_a_rank(tp).kv_heads, self.head_dim))

    def gathered_channels(self, layout: Layout) -> float:
        return 2 * self.on_a_rank(layout.tp).kv_heads * self.head_dim

    def gpu_activations(self, batch: MicroBatchShape) -> Activations:
        # The bytes of one token's queries, and of its keys or its values.
        own = self.on_a_rank(batch.layout.tp)
        query, key = (batch.itemsize * heads * self.head_dim for heads in (own.heads, own.kv_heads))
        projection = query + 2 * key
        kept = projection + query  # the kernel's inputs and its output
        if self.qk_norm:
            kept += projection
        if self.gated:
            kept += 2 * query  # the gate's sigmoid, and the gated output
        whole_pack = 2 * batch.gathered(self.gathered_channels(batch.layout))  # with their gradients
        working, recomputable = projection + query, self.qk_norm * projection + self.gated * query
        return Activations(batch.tokens * kept, batch.tokens * working + whole_pack, batch.tokens * recomputable)

    def table_bytes(self, batch: MicroBatchShape) -> dict[Hashable, float]:
        return {(self.rope, self.head_dim): batch.tokens * 4 * self.rope.channels(self.head_dim)}

    def kernel_cases(self, layout: Layout) -> list[Case]:
        own = self.on_a_rank(layout.tp)
        sizes = own.heads, own.kv_heads, self.head_dim
        return [
            Rotation(*sizes, self.qk_norm, self.head_dim - self.rope.channels(self.head_dim)),
            Attention(*sizes, bool(self.window)),
        ]

    def megatron_settings(self) -> dict[str, Any]:
        return {"qk_layernorm": True} if self.qk_norm else {}  # with it, Megatron sums those norms' gradients over TP

    def megatron_spec(self, modules: "Modules") -> "SublayerSpec":
        from rlcore.layers.softmax_attention.training import attention_spec

        return attention_spec(self, modules)

    def decoder(self, weights: "Weights") -> "Forward":
        from rlcore.layers.softmax_attention.decoding import AttentionDecoder

        return AttentionDecoder(self, weights)

    def vllm_cpu_obstacle(self) -> str | None:
        if self.head_dim in _VLLM_CPU_HEAD_SIZES:
            return None
        return f"vLLM has no CPU kernel for this model's head size of {self.head_dim}"
