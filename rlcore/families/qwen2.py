"""Qwen2 and Qwen2.5: biases on q, k and v only. The later layers may have a sliding window."""

from dataclasses import replace

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture
from rlcore.families.decoder_config import read_decoder, sliding_layers, with_windows
from rlcore.families.hf_config import ConfigFields


def declare(config: ConfigFields) -> Architecture:
    config.require("architectures", ["Qwen2ForCausalLM"])
    config.require("use_mrope", False)
    return replace(read_qwen_decoder(config), qkv_bias=True)


def read_qwen_decoder(config: ConfigFields) -> Architecture:
    config.assume(num_key_value_heads=32, max_position_embeddings=32_768, max_window_layers=28)
    model, window = read_decoder(config), read_qwen_window(config)
    first = config.count("max_window_layers")
    layers = sliding_layers(config, model.layers, default=range(first, model.layers) if window else [])
    if layers and not window:
        raise UserError(f"{config.where}: the sliding layers of layer_types need use_sliding_window and sliding_window")
    return with_windows(model, window, layers)


def read_qwen_window(config: ConfigFields) -> int | None:
    """Most checkpoints state a window, and switch it off."""
    config.assume(sliding_window=4096)
    config.ignore(["sliding_window"])
    return config.optional("sliding_window", int) if config.take("use_sliding_window", bool, False) else None
