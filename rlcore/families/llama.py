"""Llama and Mistral."""

from dataclasses import replace

from rlcore.families.architecture import Architecture
from rlcore.families.hf_config import ConfigFields, read_decoder, with_windows


def declare_llama(config: ConfigFields) -> Architecture:
    """Llama 2 and 3.x, SmolLM2, TinyLlama and others with `model_type: llama`."""
    config.require("architectures", ["LlamaForCausalLM"])
    config.require("rope_interleaved", False)
    config.ignore(["pretraining_tp", "is_llama_config"])
    bias, mlp_bias = config.take("attention_bias", bool, False), config.take("mlp_bias", bool, False)
    return replace(read_decoder(config), qkv_bias=bias, attention_output_bias=bias, mlp_bias=mlp_bias)


def declare_mistral(config: ConfigFields) -> Architecture:
    """Mistral 7B, Nemo and Small: no biases, and one sliding window, or none, for all layers."""
    config.require("architectures", ["MistralForCausalLM"])
    config.assume(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    return with_windows(read_decoder(config), config.optional("sliding_window", int))
