"""From a config.json to the family that understands it."""

from collections.abc import Callable, Sequence
from typing import Any

from rlcore.core.errors import UserError
from rlcore.families import llama
from rlcore.families.architecture import Architecture
from rlcore.families.hf_config import ConfigFields

_FAMILIES: dict[str, Callable[[ConfigFields], Architecture]] = {"llama": llama.declare}

# None of these changes what the policy computes. Dropout is always off: the engine samples without it.
_IRRELEVANT = (
    *("_name_or_path", "_attn_implementation_autoset", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "initializer_range", "attention_dropout", "use_cache", "gradient_checkpointing"),
    *("bos_token_id", "eos_token_id", "unsloth_version", "unsloth_fixed"),
)


def read_architecture(config: dict[str, Any], where: str, ignored: Sequence[str] = ()) -> Architecture:
    """`where` names the file in messages, and `ignored` lists unknown fields that the user vouches for."""
    fields = ConfigFields(config, where)
    family = fields.take("model_type", str)
    if family not in _FAMILIES:
        raise UserError(f"{where}: model_type={family!r} is not supported; supported: {', '.join(_FAMILIES)}")
    if config.get("quantization_config"):
        raise UserError(f"{where}: quantization_config is not supported; use the model's unquantized weights")
    architecture = _FAMILIES[family](fields)
    fields.ignore([*_IRRELEVANT, *ignored])
    if unknown := fields.left():
        raise UserError(
            f"{where}: unsupported field {', '.join(unknown)}; if it does not change what the model computes, "
            f"add 'model.ignore_config_fields=[{', '.join([*ignored, *unknown])}]'"
        )
    if architecture.heads % architecture.kv_heads:
        raise UserError(f"{where}: num_attention_heads must be a multiple of num_key_value_heads")
    return architecture
