"""Mistral 7B, Nemo and Small: no biases, and one sliding window, or none, for all layers."""

from rlcore.families.architecture import Architecture
from rlcore.families.decoder_config import read_decoder, with_windows
from rlcore.families.hf_config import ConfigFields


def declare(config: ConfigFields) -> Architecture:
    config.require("architectures", ["MistralForCausalLM"])
    config.assume(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    return with_windows(read_decoder(config), config.optional("sliding_window", int))
