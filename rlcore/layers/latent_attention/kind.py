"""The tensors and the cost of latent attention."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rlcore.core.layout import Layout
from rlcore.kernels.cases import Attention, CachedAttention, Case, Norm
from rlcore.layers.kind import Activations, CacheShape, MicroBatchShape, Mixer, SplitSize
from rlcore.layers.rope import Rope
from rlcore.layers.tensors import LAYERS, TensorRule, column_parallel_rules, norm_rule, row_parallel_rules

if TYPE_CHECKING:
    from rlcore.layers.decoding import Forward, Weights
    from rlcore.layers.training import Modules, SublayerSpec

# Megatron's keys.
QUERY_DOWN = LAYERS + "self_attention.linear_q_down_proj"
QUERY_NORM = LAYERS + "self_attention.q_latent_norm.weight"
QUERY_UP = LAYERS + "self_attention.linear_q_up_proj"
KV_DOWN = LAYERS + "self_attention.linear_kv_down_proj"
KV_NORM = LAYERS + "self_attention.kv_latent_norm.weight"
KV_UP = LAYERS + "self_attention.linear_kv_up_proj"
OUT = LAYERS + "self_attention.linear_proj"


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """A query and a key have `content_dim` channels without RoPE, and then `rope_dim` with it.

    A key's content and the value come from the token's latent. The rest of the key is the same for all heads.
    """

    norm_key: ClassVar[str] = LAYERS + "input_layernorm.weight"
    splits_context: ClassVar[bool] = True
    vllm_cpu_caches_prefixes: ClassVar[bool] = False

    heads: int
    query_rank: int  # the queries have a latent of their own with this width; 0 if they come straight from the token
    kv_rank: int
    content_dim: int
    rope_dim: int
    value_dim: int
    rope: Rope
    pairs_neighbours: bool  # RoPE turns a channel together with the next, and not with the one half of `rope_dim` away
    scale: float  # of the scores
    latent_eps: float  # of the latents' norms
    module: str = "self_attn"  # in Hugging Face's layer

    @property
    def layer_type(self) -> str:
        return "full_attention"

    @property
    def key_dim(self) -> int:
        return self.content_dim + self.rope_dim

    def tensors(self) -> Iterator[TensorRule]:
        module, heads, queries = self.module, self.heads, self.heads * self.key_dim

        def down(key: str, name: str, outputs: int) -> TensorRule:
            return TensorRule(f"{key}.weight", {f"{module}.{name}.weight": (outputs, self.hidden)}, linear="plain")

        if self.query_rank:
            yield down(QUERY_DOWN, "q_a_proj", self.query_rank)
            yield norm_rule(QUERY_NORM, f"{module}.q_a_layernorm", self.query_rank)
            yield from column_parallel_rules(QUERY_UP, {f"{module}.q_b_proj": queries}, self.query_rank)
        else:
            yield from column_parallel_rules(QUERY_UP, {f"{module}.q_proj": queries}, self.hidden)
        yield down(KV_DOWN, "kv_a_proj_with_mqa", self.kv_rank + self.rope_dim)
        yield norm_rule(KV_NORM, f"{module}.kv_a_layernorm", self.kv_rank)
        expanded = {f"{module}.kv_b_proj": heads * (self.content_dim + self.value_dim)}
        yield from column_parallel_rules(KV_UP, expanded, self.kv_rank)
        yield from row_parallel_rules(OUT, f"{module}.o_proj", self.hidden, heads * self.value_dim)

    def split_sizes(self) -> list[SplitSize]:
        return [SplitSize("tp", self.heads, "attention heads")]

    def flops(self, tokens: int, attended: int) -> int:
        weights = sum(rule.shape[0] * rule.shape[1] for rule in self.tensors() if rule.linear)
        return 2 * (tokens * weights + attended * self.heads * (self.key_dim + self.value_dim))

    def cache_shape(self, tp: int = 1) -> CacheShape:
        """Only the latent and the shared part of the key. Every TP rank needs all of them."""
        return CacheShape(per_token=(1, 1, self.kv_rank + self.rope_dim))

    def gathered_channels(self, layout: Layout) -> float:
        return 2 * self.key_dim * self.heads / layout.tp  # the values are padded to the keys' width

    def gpu_activations(self, batch: MicroBatchShape) -> Activations:
        width = batch.itemsize * self.heads / batch.layout.tp  # of one channel in all heads
        latents = 2 * batch.hidden_bytes * (self.query_rank + self.kv_rank) / self.hidden
        kept = latents + width * (4 * self.key_dim + self.value_dim)  # the kernel's inputs and its output, twice
        whole_pack = 2 * batch.gathered(self.gathered_channels(batch.layout))  # with their gradients
        working = width * (4 * self.key_dim - self.value_dim)
        recomputable = latents / 2 + width * ((3 if self.query_rank else 2) * self.key_dim + self.value_dim)
        return Activations(batch.tokens * kept, batch.tokens * working + whole_pack, batch.tokens * recomputable)

    def table_bytes(self, batch: MicroBatchShape) -> dict[Hashable, float]:
        return {(self.rope, self.rope_dim): batch.tokens * 4 * self.rope_dim}

    def kernel_cases(self, layout: Layout) -> list[Case]:
        heads = self.heads // layout.tp
        return [
            *(Norm(rank) for rank in (self.query_rank, self.kv_rank) if rank),
            Attention(heads, heads, self.key_dim, False),
        ]

    def decoding_cases(self) -> list[Case]:
        return [CachedAttention(Attention(self.heads, 1, self.kv_rank + self.rope_dim, False))]

    def megatron_spec(self, modules: "Modules") -> "SublayerSpec":
        from rlcore.layers.latent_attention.training import latent_attention_spec

        return latent_attention_spec(self)

    def decoder(self, weights: "Weights") -> "Forward":
        from rlcore.layers.latent_attention.decoding import LatentAttentionDecoder

        return LatentAttentionDecoder(self, weights)

    def vllm_cpu_obstacle(self) -> str | None:
        if (self.kv_rank, self.rope_dim) == (512, 64):
            return None
        return "vLLM's CPU kernel for latent attention needs kv_lora_rank=512 and qk_rope_head_dim=64"

    def vllm_correction(self) -> AbstractContextManager[None]:
        from rlcore.layers.latent_attention.in_vllm import overriding_latent_attention

        return overriding_latent_attention(self.latent_eps, self.pairs_neighbours)

    def tiny_config(self) -> dict[str, Any]:
        """vLLM's kernels take the released sizes of a head and of the latent."""
        return {"num_key_value_heads": 4, "q_lora_rank": 64 if self.query_rank else None}
