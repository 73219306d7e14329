"""Gemma 3: the text models, and the text model inside the multimodal ones."""

from dataclasses import replace

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture, Attention, TensorNames
from rlcore.families.hf_config import ConfigFields, layers_of_type, read_decoder, rope_from, text_model_of
from rlcore.layers.rope import Rope

# The multimodal checkpoints leave out whatever equals these.
_DEFAULTS = {
    **{"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
    **{"max_position_embeddings": 131_072, "sliding_window": 4096, "tie_word_embeddings": True, "pad_token_id": 0},
}
_IMAGE_FIELDS = ("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")


def declare(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Gemma3ForCausalLM"])
    config.assume(**_DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", False)
    config.require("attn_logit_softcapping", None)
    config.require("final_logit_softcapping", None)
    config.ignore(["cache_implementation", "_sliding_window_pattern"])  # the second only comes with layer_types
    local_rope, global_rope = _read_ropes(config)
    model, period = read_decoder(config, global_rope), config.take("sliding_window_pattern", int, 6)
    usual = [layer for layer in range(model.layers) if (layer + 1) % period]
    sliding = layers_of_type(config, "sliding_attention", model.layers, usual)
    local, bias = Attention(local_rope, config.take("sliding_window", int)), config.take("attention_bias", bool, False)
    return replace(
        model,
        attention=tuple(local if layer in sliding else own for layer, own in enumerate(model.attention)),
        qkv_bias=bias,
        attention_output_bias=bias,
        qk_norm=True,
        output_norms=True,
        zero_centered_norms=True,
        activation="gelu_tanh",
        embedding_scale=model.hidden**0.5,
        attention_scale=config.take("query_pre_attn_scalar", float) ** -0.5,
        names=TensorNames(mlp_norm="pre_feedforward_layernorm"),
    )


def declare_multimodal(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Gemma3ForConditionalGeneration"])
    config.ignore([*_IMAGE_FIELDS, "pad_token_id"])
    alone = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    return text_model_of(config, declare, alone, is_tied=True, unused=["*vision_tower.*", "*multi_modal_projector.*"])


def _read_ropes(config: ConfigFields) -> tuple[Rope, Rope]:
    """That of the layers with a window, and that of the others. The older spelling scales only the second."""
    kinds = ConfigFields(config.take("rope_parameters", dict, {}), f"{config.where}, rope_parameters")
    sliding = kinds.take("sliding_attention", dict, {})
    full = {"rope_type": "default"} | kinds.take("full_attention", dict, {}) | config.take("rope_scaling", dict, {})
    if kinds.unread():
        raise UserError(f"{kinds.where}: {kinds.unread()[0]} belongs inside full_attention or sliding_attention")
    return (
        rope_from(config, sliding, "the RoPE of sliding_attention", config.take("rope_local_base_freq", float, 1e4)),
        rope_from(config, full, "the RoPE of full_attention", config.take("rope_theta", float, 1e6)),
    )
