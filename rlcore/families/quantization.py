"""Which quantized checkpoints can be read."""

from typing import Any

from rlcore.core.errors import UserError


def check_quantization(config: dict[str, Any], where: str) -> None:
    if config.get("quantization_config"):
        raise UserError(f"{where}: quantization_config is not supported; use the model's unquantized weights")
