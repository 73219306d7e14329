"""DeepSeek-V3 and the models built like it, such as Kimi-K2 and Moonlight; and GLM-4.5, which has the same experts."""

from dataclasses import replace
from typing import Any

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture, Experts
from rlcore.families.hf_config import ConfigFields, read_decoder, read_rope, yarn_gain
from rlcore.layers.latent_attention.kind import LatentAttention
from rlcore.layers.mixture_of_experts.kind import SigmoidRouting


def declare_deepseek_v3(config: ConfigFields) -> Architecture:
    config.require("architectures", ["DeepseekV3ForCausalLM"])
    config.require("attention_bias", False)
    config.assume(max_position_embeddings=4096, q_lora_rank=1536, n_routed_experts=256, moe_intermediate_size=2048)
    config.assume(n_group=8, topk_group=4, first_k_dense_replace=3, routed_scaling_factor=2.5)
    config.ignore(["pretraining_tp", "qk_head_dim"])
    model, rope = read_decoder(config), config.take("rope_scaling", dict, config.take("rope_parameters", dict, {}))
    content_dim, rope_dim = config.take("qk_nope_head_dim", int, 128), config.take("qk_rope_head_dim", int, 64)
    attention = LatentAttention(
        hidden=model.hidden,
        heads=model.heads,
        query_rank=config.optional("q_lora_rank", int) or 0,
        kv_rank=config.take("kv_lora_rank", int, 512),
        content_dim=content_dim,
        rope_dim=rope_dim,
        value_dim=config.take("v_head_dim", int, 128),
        rope=model.attention[0].rope,
        pairs_neighbours=config.take("rope_interleave", bool, True),
        scale=(content_dim + rope_dim) ** -0.5 * yarn_gain(rope.get("factor", 1), rope.get("mscale_all_dim") or 0) ** 2,
        latent_eps=1e-6,  # in transformers, whatever rms_norm_eps says
    )
    if model.kv_heads != model.heads or attention.value_dim > attention.key_dim or attention.rope.fraction != 1:
        raise UserError(
            f"{config.where}: latent attention needs num_key_value_heads equal to num_attention_heads, a v_head_dim "
            "of at most qk_nope_head_dim + qk_rope_head_dim, and no partial_rotary_factor"
        )
    mixers = dict.fromkeys(range(model.layers), attention)
    return _with_experts(replace(model, head_dim=rope_dim, mixers=mixers), config)


def as_transformers_knows(config: dict[str, Any]) -> dict[str, Any]:
    """DeepSeek-V3's and Kimi-K2's configs name code of their own, which transformers' own class has replaced."""
    if config.get("model_type") not in ("deepseek_v3", "kimi_k2"):
        return config
    return {name: value for name, value in config.items() if name != "auto_map"} | {"model_type": "deepseek_v3"}


def declare_glm4_moe(config: ConfigFields) -> Architecture:
    """Its attention is Qwen's, with RoPE on half of each head."""
    config.require("architectures", ["Glm4MoeForCausalLM"])
    config.assume(max_position_embeddings=131_072, num_key_value_heads=8, rms_norm_eps=1e-5)
    config.assume(n_routed_experts=128, moe_intermediate_size=1408, first_k_dense_replace=1)
    model = read_decoder(config, read_rope(config, fraction=0.5))
    bias, qk_norm = config.take("attention_bias", bool, False), config.take("use_qk_norm", bool, False)
    return _with_experts(replace(model, qkv_bias=bias, qk_norm=qk_norm), config)


def _with_experts(model: Architecture, config: ConfigFields) -> Architecture:
    for name, value in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        config.require(name, value)
    # The recipe sets the layout and the load-balancing loss.
    config.ignore(["ep_size", "aux_loss_alpha", "seq_aux", "output_router_logits"])
    config.assume(num_mtp_layers=1)
    config.assume(num_nextn_predict_layers=config.count("num_mtp_layers"))
    ffn, count = config.take("moe_intermediate_size", int), config.take("n_routed_experts", int)
    groups, scale = config.take("n_group", int, 1), config.take("routed_scaling_factor", float, 1.0)
    routing = SigmoidRouting(groups, config.take("topk_group", int, 1), scale)
    experts = Experts(
        count=count,
        per_token=config.take("num_experts_per_tok", int, 8),
        ffn=ffn,
        renormalize=config.take("norm_topk_prob", bool, True),
        layers=tuple(range(config.count("first_k_dense_replace"), model.layers)),
        sigmoid=routing,
        shared_ffn=ffn * config.take("n_shared_experts", int, 1),
    )
    reachable = count // groups * routing.groups_per_token
    if count % groups or count < 2 * groups or not experts.per_token <= reachable <= count:
        raise UserError(
            f"{config.where}: n_group={groups} must cut the {count} experts into equal groups of at least 2, and "
            f"topk_group={routing.groups_per_token} of those must hold a token's {experts.per_token} experts"
        )
    # The layers that predict further tokens are stored after the last one, and are not trained.
    extra = range(model.layers, model.layers + config.count("num_nextn_predict_layers"))
    unused = (*model.unused_tensors, *(f"model.layers.{layer}.*" for layer in extra))
    return replace(model, experts=experts if experts.layers else None, unused_tensors=unused)
