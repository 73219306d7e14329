"""Qwen3-MoE: Qwen3's attention, and experts in place of the MLP in all or some layers."""

from dataclasses import replace

from rlcore.families.architecture import Architecture, Experts
from rlcore.families.decoder_config import read_decoder, with_windows
from rlcore.families.hf_config import ConfigFields
from rlcore.families.qwen2 import read_qwen_window


def declare(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Qwen3MoeForCausalLM"])
    config.assume(num_key_value_heads=4, max_position_embeddings=32_768)
    # transformers gives every layer the window. The recipe sets the load-balancing loss.
    config.ignore(["max_window_layers", "output_router_logits", "router_aux_loss_coef"])
    # Qwen3-Coder's config spells out what every model of the family has.
    for name, value in {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}.items():
        config.require(name, value)
    model = with_windows(read_decoder(config), read_qwen_window(config))
    step, dense = config.take("decoder_sparse_step", int, 1), config.take("mlp_only_layers", list, [])
    experts = Experts(
        count=config.take("num_experts", int, config.take("num_local_experts", int, 128)),
        per_token=config.take("num_experts_per_tok", int, 8),
        ffn=config.take("moe_intermediate_size", int, 768),
        renormalize=config.take("norm_topk_prob", bool, False),
        layers=tuple(layer for layer in range(step - 1, model.layers, step) if layer not in dense),
    )
    bias = config.take("attention_bias", bool, False)
    return replace(
        model, qk_norm=True, qkv_bias=bias, attention_output_bias=bias, experts=experts if experts.layers else None
    )
