"""Qwen3: Qwen2 with QK norm in place of the biases."""

from dataclasses import replace

from rlcore.families.architecture import Architecture
from rlcore.families.hf_config import ConfigFields
from rlcore.families.qwen2 import read_qwen_decoder


def declare(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Qwen3ForCausalLM"])
    config.assume(head_dim=128)
    bias = config.take("attention_bias", bool, False)
    return replace(read_qwen_decoder(config), qk_norm=True, qkv_bias=bias, attention_output_bias=bias)
