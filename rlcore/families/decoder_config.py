"""The fields that the configs of most decoders share."""

from collections.abc import Sequence
from dataclasses import replace

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture, Attention
from rlcore.families.hf_config import ConfigFields
from rlcore.families.rope import Rope, read_rope

_SLIDING, _FULL = "sliding_attention", "full_attention"


def read_decoder(config: ConfigFields, rope: Rope | None = None) -> Architecture:
    """A decoder like Llama's without biases, from fields named as Llama names them. A family changes what differs."""
    config.assume(max_position_embeddings=2048)
    hidden, vocab = config.take("hidden_size", int), config.take("vocab_size", int)
    heads = config.take("num_attention_heads", int)
    config.require("hidden_act", "silu")
    return Architecture(
        hidden=hidden,
        heads=heads,
        kv_heads=config.take("num_key_value_heads", int, heads),
        head_dim=config.take("head_dim", int, hidden // heads),
        ffn=config.take("intermediate_size", int),
        vocab=vocab,
        context=config.take("max_position_embeddings", int),
        norm_eps=config.take("rms_norm_eps", float, 1e-6),
        attention=(Attention(rope or read_rope(config)),) * config.take("num_hidden_layers", int),
        tied=config.take("tie_word_embeddings", bool, False),
        padding_id=config.token_id("pad_token_id", vocab),
    )


def with_windows(model: Architecture, window: int | None, layers: Sequence[int] | None = None) -> Architecture:
    """A copy in which those layers, or all, have a sliding window."""
    attention = (
        replace(own, window=window) if layers is None or layer in layers else own
        for layer, own in enumerate(model.attention)
    )
    return replace(model, attention=tuple(attention))


def sliding_layers(config: ConfigFields, count: int, default: Sequence[int]) -> Sequence[int]:
    """Those that `layer_types` marks, where the config has that field."""
    types = config.optional("layer_types", list)
    if types is None:
        return default
    if len(types) != count or any(kind not in (_SLIDING, _FULL) for kind in types):
        raise UserError(f"{config.where}: layer_types must hold {_SLIDING} or {_FULL} for each of the {count} layers")
    return [layer for layer, kind in enumerate(types) if kind == _SLIDING]
