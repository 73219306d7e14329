"""Llama 2 and 3.x, SmolLM2, TinyLlama and others with `model_type: llama`."""

from dataclasses import replace

from rlcore.families.architecture import Architecture
from rlcore.families.decoder_config import read_decoder
from rlcore.families.hf_config import ConfigFields


def declare(config: ConfigFields) -> Architecture:
    config.require("architectures", ["LlamaForCausalLM"])
    config.require("rope_interleaved", False)
    config.ignore(["pretraining_tp", "is_llama_config"])
    bias, mlp_bias = config.take("attention_bias", bool, False), config.take("mlp_bias", bool, False)
    return replace(read_decoder(config), qkv_bias=bias, attention_output_bias=bias, mlp_bias=mlp_bias)
