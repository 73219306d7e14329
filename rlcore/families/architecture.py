"""What a family declares: the decoder's sizes and parts, and what its checkpoints call them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from rlcore.families.rope import Rope


@dataclass(frozen=True)
class Attention:
    """What may differ between the attention of two layers."""

    rope: Rope
    window: int | None = None  # a token sees this many positions, its own included


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A softmax router sends each token to `per_token` of `count` gated MLPs."""

    count: int
    per_token: int
    ffn: int
    renormalize: bool  # the chosen experts' probabilities are scaled to a sum of 1
    layers: tuple[int, ...]  # the others have a dense MLP


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """The Hugging Face modules. Those from `attention_norm` on lie inside `layer`."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{layer}"
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str = "post_attention_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_output_norm: str = "post_feedforward_layernorm"
    router: str = "mlp.gate"
    expert_gate: str = "mlp.experts.{expert}.gate_proj"
    expert_up: str = "mlp.experts.{expert}.up_proj"
    expert_down: str = "mlp.experts.{expert}.down_proj"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A pre-norm decoder with RMSNorm, grouped-query attention, RoPE and a gated MLP."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    context: int
    norm_eps: float
    attention: tuple[Attention, ...]  # one for each layer
    tied: bool
    padding_id: int | None  # as in transformers, looking this token up gives its embedding no gradient
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # each head's query and key are normed before RoPE
    output_norms: bool = False  # so are the outputs of the attention and the MLP, before they join the residual
    zero_centered_norms: bool = False  # a norm multiplies by 1 + its weight
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default, head_dim ** -0.5
    experts: Experts | None = None
    names: TensorNames = TensorNames()
    unused_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq",)  # glob patterns of stored tensors that are not needed
    # rlcore sets these:
    head: Literal["logits", "score", "new score"] = "logits"  # a score is one number per token; a new one has no source
    text_config: dict[str, Any] | None = field(default=None, hash=False)  # if it lies inside a multimodal model

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def scalar(self) -> bool:
        return self.head != "logits"

    @property
    def softmax_scale(self) -> float:
        return self.attention_scale or float(self.head_dim**-0.5)

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return self.experts.layers if self.experts else ()

    @property
    def dense_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.layers) if layer not in self.expert_layers)

    def rope_tables(self, positions: Tensor, dtype: torch.dtype) -> dict[Rope, tuple[Tensor, Tensor]]:
        ropes = {layer.rope for layer in self.attention}
        return {rope: rope.tables(positions, self.head_dim, dtype) for rope in ropes}

    def kv_bytes(self, itemsize: int, tp: int = 1) -> int:
        """Of one token's keys and values, on one of an engine's ranks."""
        return 2 * self.layers * max(1, self.kv_heads // tp) * self.head_dim * itemsize

    def padded_vocab(self, tp: int) -> int:
        return -(-self.vocab // tp) * tp

    def forward_flops(self, tokens: int, attended: int, scored: int) -> int:
        """For `tokens` positions that make `attended` query-key pairs and `scored` rows of logits."""
        channels = self.layers * 2 * (self.heads + self.kv_heads) * self.head_dim
        if experts := self.experts:
            channels += len(experts.layers) * (experts.count + 3 * experts.per_token * experts.ffn)
        channels += (self.layers - len(self.expert_layers)) * 3 * self.ffn
        pairs = sum(min(attended, tokens * (layer.window or attended)) for layer in self.attention)
        head = self.hidden * (1 if self.scalar else self.vocab)
        return 2 * (tokens * self.hidden * channels + pairs * 2 * self.heads * self.head_dim + scored * head)
