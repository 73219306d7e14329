"""A miniature of any config: the same layers and the same width of a head, with few heads, experts and columns."""

import re
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from rlcore.families.any_decoder.building import stored_buffers

_HIDDEN = ("hidden_size", "n_embd", "d_model", "emb_dim")
_HEADS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads"),
    *("num_decoder_attention_heads", "swa_num_attention_heads", "num_attention_heads_per_layer"),
)
_KV_HEADS = r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|num_query_groups"
# These are tied to the hidden size, so they shrink in proportion to it.
_PROPORTIONAL = (
    *_HIDDEN,
    *(
        "mamba_n_heads",
        "mamba_num_heads",
        "mamba_d_ssm",
        "mamba_headdim",
        "lru_width",
        "attention_hidden_size",
        "embedding_dim",
    ),
    *("word_embed_proj_dim", "embedding_size", "input_embedding_size", "output_embedding_size", "ple_embed_dim"),
)
_NOT_NESTED = ("_name_or_path", "output_attentions")  # some nested configs write these, and refuse to read them
_EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num"
_EXPERTS_PER_TOKEN = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
# The most that the fields which match each pattern may be.
_LIMITS = {
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|n_inner|d_inner|dff|dim_ff|feed_forward_size|block_ff_dim": 48,
    r".*_lora_rank|hidden_size_per_layer_input|moe_latent_size|.*_d_state|(ssm_)?state_size": 16,
    r"linear_num_(key_|value_)?heads": 2,
    r"(mamba_)?n_groups?|topk_group|num_expert_group": 1,
    r"(mamba_)?chunk_size": 16,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 1024,
    _EXPERTS: 4,
    _EXPERTS_PER_TOKEN: 2,
}
# Lengths and scores beyond which a model behaves differently. A short sequence must reach them.
_THRESHOLDS = (
    r".*window(_size)?|attention_chunk_size|local_attention|index_topk|indexer_budget|floor_scale"
    r"|attn_logit_softcapping"
)


def shrunk(
    config: dict[str, Any], heads: int = 2, vocab: int | None = None, reach: int | None = None
) -> dict[str, Any]:
    """`config` is a text model's, with all of its fields. `reach` is the most that a window or a chunk may span."""
    hidden, own_heads = _first(config, _HIDDEN) or 64, _first(config, _HEADS)
    if own_heads and hidden % own_heads == 0:
        ratio = min(Fraction(heads, own_heads), Fraction(1))
    else:
        ratio = min(Fraction(32 * heads, hidden), Fraction(1))
    limits = _LIMITS | ({r"(decoder_)?vocab_size(_per_layer_input)?": vocab} if vocab else {})
    limits |= {_THRESHOLDS: reach} if reach else {}

    def field(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            own = {key: field(str(key), each) for key, each in value.items() if key not in _NOT_NESTED}
            if reach and "llama_4_scaling_beta" in own:  # it scales the queries beyond this position
                own["original_max_position_embeddings"] = reach
            return own
        if isinstance(value, list | tuple):
            return [field(name, each) for each in value]
        if type(value) not in (int, float):
            return value
        if name in _PROPORTIONAL:
            return max(1, int(value * ratio))
        if name in _HEADS:
            return min(value, heads)
        if re.fullmatch(_KV_HEADS, name):
            return min(value, heads if value == own_heads else heads // 2)
        if vocab and re.search("token_(id|index)$", name) and value >= vocab:
            return value % vocab
        return min([value, *(type(value)(most) for pattern, most in limits.items() if re.fullmatch(pattern, name))])

    return {name: field(name, value) for name, value in config.items()}


def share_of_experts(config: dict[str, Any]) -> float:
    """The part of a layer's experts that one token goes to."""
    fields = config | (config.get("ffn_config") or {})
    chosen, count = (
        _first(fields, tuple(name for name in fields if re.fullmatch(pattern, name)))
        for pattern in (_EXPERTS_PER_TOKEN, _EXPERTS)
    )
    return min(1.0, chosen / count) if chosen and count else 1.0


@torch.no_grad()
def randomize(module: Any, seed: int = 0) -> None:
    """Every weight gets a value of consequence: a gate that starts at 0 would hide the layer behind it."""
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, Tensor] = dict(module.named_parameters())
    tensors |= {
        name: each for name, each in stored_buffers(module).items() if each.ndim == 1 and each.is_floating_point()
    }
    for name, tensor in tensors.items():
        fill_at_random(name, tensor, generator)


def fill_at_random(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """By its name and shape alone. An unknown vector is taken for a gain."""
    if name.endswith("bias"):
        tensor.uniform_(-0.2, 0.2, generator=generator)
    elif tensor.ndim > 1:
        bound = (3 / max(tensor.shape[-2:])) ** 0.5
        tensor.uniform_(-bound, bound, generator=generator)
    elif re.search(r"\b[qk]_norm", name):  # where no scale follows, larger scores make a deep model chaotic
        tensor.uniform_(0.25, 0.5, generator=generator)
    else:
        tensor.uniform_(0.5, 1.0, generator=generator)


def _first(config: dict[str, Any], names: tuple[str, ...]) -> int | None:
    return next((config[name] for name in names if type(config.get(name)) is int), None)
