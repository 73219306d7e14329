"""A config's `quantization_config`. rlcore reads FP8 and MXFP4 weights, dequantized, and trains and writes floats."""

from typing import Any, Literal, NamedTuple

from rlcore.core.errors import UserError

FIELD = "quantization_config"
_DEFAULT_BLOCK = [128, 128]  # as in transformers


class Quantization(NamedTuple):
    method: Literal["fp8", "mxfp4"]
    block: tuple[int, int] | None = None  # the rows and columns that share an FP8 scale; None is the whole matrix


def read_quantization(config: dict[str, Any], where: str) -> Quantization | None:
    """Refuses what rlcore cannot read. A multimodal model may state it for its text model."""
    text_config = config.get("text_config")
    settings = config.get(FIELD) or (text_config.get(FIELD) if isinstance(text_config, dict) else None)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise UserError(f"{where}: {FIELD} must be a JSON object")
    method = settings.get("quant_method")
    if method == "mxfp4":
        return Quantization("mxfp4")
    if method != "fp8":
        if not method and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
            method = "bitsandbytes"  # its older configs name no method
        named = f"with {method}" if method else f"by a method that its {FIELD} does not name"
        raise UserError(
            f"{where}: the weights are quantized {named}, and rlcore reads only the methods fp8 and mxfp4; "
            "use the model's unquantized weights"
        )
    block = settings.get("weight_block_size", _DEFAULT_BLOCK)
    if block is None:
        return Quantization("fp8")
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise UserError(f"{where}: {FIELD}.weight_block_size={block!r} must be two positive integers")
    return Quantization("fp8", (block[0], block[1]))


def check_quantization(config: dict[str, Any], where: str) -> None:
    read_quantization(config, where)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the dequantized model. Nested configs lose the field too."""
    return {
        name: without_quantization(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name != FIELD
    }
