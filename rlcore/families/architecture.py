"""What a family declares: the decoder's sizes, and how its Hugging Face tensors make up Megatron's."""

from dataclasses import dataclass
from typing import Literal

from rlcore.families.rope import Rope


@dataclass(frozen=True)
class TensorRule:
    """One Megatron tensor: Hugging Face tensors joined along their first axis."""

    key: str  # in Megatron's sharded state dict, where a tensor of the layers has the layer as its first axis
    sources: dict[str, tuple[int, ...]]  # name -> shape; the name holds {layer} if each layer has one
    # How TP splits it. "rows" splits each source alike; "vocabulary" first pads the rows to a multiple of TP.
    split: Literal["replicated", "rows", "columns", "vocabulary"]
    interleave: int = 1  # the sources alternate this many times: q, k and v do so once per KV head


@dataclass(frozen=True)
class Architecture:
    """A pre-norm decoder with RMSNorm, grouped-query attention, RoPE and a SwiGLU MLP."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    context: int
    norm_eps: float
    rope: Rope
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    padding_id: int | None  # as in transformers, looking this token up gives its embedding no gradient
    tensors: tuple[TensorRule, ...]
    unused_tensors: tuple[str, ...]  # glob patterns of stored tensors that are not needed
    scalar: bool = False  # its head gives one number per token, in place of logits

    def padded_vocab(self, tp: int) -> int:
        return -(-self.vocab // tp) * tp

    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every Hugging Face tensor that the model needs."""
        return {
            name.format(layer=layer): shape
            for rule in self.tensors
            for name, shape in rule.sources.items()
            for layer in range(self.layers if "{layer}" in name else 1)
        }

    def forward_flops(self, tokens: int, attended: int, scored: int) -> int:
        """For `tokens` positions that make `attended` query-key pairs and `scored` rows of logits."""
        per_token = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.ffn)
        per_pair = 2 * self.heads * self.head_dim
        head = self.hidden * (1 if self.scalar else self.vocab)
        return 2 * (self.layers * (tokens * per_token + attended * per_pair) + scored * head)


# Megatron's keys. A norm is named after the linear layer that Transformer Engine fuses it into.
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
VALUE_HEAD = "value_head.weight"
LAYERS = "decoder.layers."
QKV = LAYERS + "self_attention.linear_qkv"
ATTENTION_OUT = LAYERS + "self_attention.linear_proj"
GATE_UP = LAYERS + "mlp.linear_fc1"
DOWN = LAYERS + "mlp.linear_fc2"
