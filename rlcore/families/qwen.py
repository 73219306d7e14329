"""Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture, Experts
from rlcore.families.hf_config import ConfigFields, layers_of_type, read_decoder, with_windows


def declare_qwen2(config: ConfigFields) -> Architecture:
    """Biases on q, k and v only. The later layers may have a sliding window."""
    config.require("architectures", ["Qwen2ForCausalLM"])
    config.require("use_mrope", False)
    return replace(_read_qwen_decoder(config), qkv_bias=True)


def declare_qwen3(config: ConfigFields) -> Architecture:
    """Qwen2 with QK norm in place of the biases."""
    config.require("architectures", ["Qwen3ForCausalLM"])
    config.assume(head_dim=128)
    bias = config.take("attention_bias", bool, False)
    return replace(_read_qwen_decoder(config), qk_norm=True, qkv_bias=bias, attention_output_bias=bias)


def declare_qwen3_moe(config: ConfigFields) -> Architecture:
    """Qwen3's attention, and experts in place of the MLP in all or some layers."""
    config.require("architectures", ["Qwen3MoeForCausalLM"])
    config.assume(num_key_value_heads=4, max_position_embeddings=32_768)
    config.ignore(["max_window_layers"])  # transformers gives every layer the window
    # Qwen3-Coder's config spells out what every model of the family has.
    for name, value in {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}.items():
        config.require(name, value)
    model = with_windows(read_decoder(config), _read_qwen_window(config))
    bias, experts = config.take("attention_bias", bool, False), read_qwen_experts(config, model)
    return replace(model, qk_norm=True, qkv_bias=bias, attention_output_bias=bias, experts=experts)


def read_qwen_experts(config: ConfigFields, model: Architecture) -> Experts | None:
    config.ignore(["output_router_logits", "router_aux_loss_coef"])  # the recipe sets the load-balancing loss
    step, dense = config.take("decoder_sparse_step", int, 1), config.take("mlp_only_layers", list, [])
    experts = Experts(
        count=config.take("num_experts", int, config.take("num_local_experts", int, 128)),
        per_token=config.take("num_experts_per_tok", int, 8),
        ffn=config.take("moe_intermediate_size", int, 768),
        renormalize=config.take("norm_topk_prob", bool, False),
        layers=tuple(layer for layer in range(step - 1, model.layers, step) if layer not in dense),
    )
    return experts if experts.layers else None


def _read_qwen_decoder(config: ConfigFields) -> Architecture:
    config.assume(num_key_value_heads=32, max_position_embeddings=32_768, max_window_layers=28)
    model, window = read_decoder(config), _read_qwen_window(config)
    first = config.count("max_window_layers")
    layers = layers_of_type(config, "sliding_attention", model.layers, range(first, model.layers) if window else [])
    if layers and not window:
        raise UserError(f"{config.where}: the sliding layers of layer_types need use_sliding_window and sliding_window")
    return with_windows(model, window, layers)


def _read_qwen_window(config: ConfigFields) -> int | None:
    """Most checkpoints state a window, and switch it off."""
    config.assume(sliding_window=4096)
    config.ignore(["sliding_window"])
    return config.optional("sliding_window", int) if config.take("use_sliding_window", bool, False) else None
