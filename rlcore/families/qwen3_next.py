"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net and the others gated attention."""

from dataclasses import replace

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture, TensorNames
from rlcore.families.hf_config import ConfigFields, layers_of_type, read_decoder, read_rope, text_model_of
from rlcore.families.qwen import read_qwen_experts
from rlcore.layers.gated_delta_net.kind import GatedDeltaNet

_IMAGE_FIELDS = ("vision_config", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


def declare_qwen3_next(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Qwen3NextForCausalLM"])
    config.require("use_sliding_window", False)
    config.assume(num_key_value_heads=2, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    return _with_experts(_read_hybrid(config, is_stored_by_head=True), config)


def declare_qwen3_5(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Qwen3_5ForCausalLM"])
    config.require("mlp_only_layers", [])
    config.assume(num_key_value_heads=4)
    return _read_hybrid(config, is_stored_by_head=False)


def declare_qwen3_5_moe(config: ConfigFields) -> Architecture:
    """Every layer has experts, so the config states no size for a dense MLP."""
    config.require("architectures", ["Qwen3_5MoeForCausalLM"])
    for name, value in {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True}.items():
        config.require(name, value)
    config.assume(num_key_value_heads=2, num_experts=256, norm_topk_prob=True, intermediate_size=512)
    # For this family, PEFT would silently drop the routed experts' adapters as it loads them.
    return _with_experts(_read_hybrid(config, is_stored_by_head=False), config, takes_adapters=False)


def declare_multimodal(config: ConfigFields) -> Architecture:
    has_experts = config.take("model_type", str) == "qwen3_5_moe"
    name, declare = ("Qwen3_5Moe", declare_qwen3_5_moe) if has_experts else ("Qwen3_5", declare_qwen3_5)
    config.require("architectures", [f"{name}ForConditionalGeneration"])
    config.ignore([*_IMAGE_FIELDS, "pad_token_id"])
    alone = {"model_type": f"{config.take('model_type', str)}_text", "architectures": [f"{name}ForCausalLM"]}
    return text_model_of(config, declare, alone, is_tied=False, unused=["*visual.*"])


def _read_hybrid(config: ConfigFields, *, is_stored_by_head: bool) -> Architecture:
    config.assume(head_dim=256, max_position_embeddings=32_768)
    config.require("attn_output_gate", True)
    # The heads that predict further tokens are not trained, and recurrent states are always in fp32.
    config.ignore(["mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype"])
    # For text, the three axes of multimodal RoPE all have the token's position.
    model = read_decoder(config, read_rope(config, fraction=0.25, ignored=["mrope_section", "mrope_interleaved"]))
    delta_net = GatedDeltaNet(
        hidden=model.hidden,
        key_heads=config.take("linear_num_key_heads", int, 16),
        value_heads=config.take("linear_num_value_heads", int, 32),
        key_dim=config.take("linear_key_head_dim", int, 128),
        value_dim=config.take("linear_value_head_dim", int, 128),
        taps=config.take("linear_conv_kernel_dim", int, 4),
        is_stored_by_head=is_stored_by_head,
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise UserError(f"{config.where}: linear_num_value_heads must be a multiple of linear_num_key_heads")
    period, bias = config.take("full_attention_interval", int, 4), config.take("attention_bias", bool, False)
    usual = [layer for layer in range(model.layers) if (layer + 1) % period]
    return replace(
        model,
        qkv_bias=bias,
        attention_output_bias=bias,
        qk_norm=True,
        attention_gate=True,
        zero_centered_norms=True,
        mixers=dict.fromkeys(layers_of_type(config, delta_net.layer_type, model.layers, usual), delta_net),
        unused_tensors=(*model.unused_tensors, "mtp.*"),
    )


def _with_experts(model: Architecture, config: ConfigFields, *, takes_adapters: bool = True) -> Architecture:
    config.assume(moe_intermediate_size=512)
    shared_ffn, experts = config.take("shared_expert_intermediate_size", int, 512), read_qwen_experts(config, model)
    return replace(
        model,
        experts=experts and replace(experts, shared_ffn=shared_ffn, shared_gate=True, takes_adapters=takes_adapters),
        names=TensorNames(shared_expert="mlp.shared_expert"),
    )
