"""Rotary position embeddings, shared by the trainer and the built-in engine."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.core.errors import UserError
from rlcore.families.hf_config import ConfigFields


@dataclass(frozen=True)
class Llama3Bands:
    """Llama 3 slows only the frequencies that turn less than `high` times in the original context."""

    low: float
    high: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    base: float
    slowdown: float = 1.0
    bands: Llama3Bands | None = None

    def tables(self, positions: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The factors for `rotate`, each [tokens, 1, head_dim], for positions [tokens]."""
        frequencies = 1.0 / self.base ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        kept = torch.zeros_like(frequencies)
        if self.bands:
            turns = frequencies * self.bands.original_context / (2 * math.pi)
            kept = ((turns - self.bands.low) / (self.bands.high - self.bands.low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / self.slowdown, frequencies, kept)
        angles = positions.float()[:, None, None] * frequencies.to(positions.device)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate heads [tokens, heads, head_dim], pairing each channel with the one half a head away."""
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


def read_rope(config: ConfigFields, default_base: float, context: int) -> Rope:
    """Read `rope_theta` and `rope_scaling`, or their newer spelling `rope_parameters`."""
    newer, older = config.take("rope_parameters", dict, {}), config.take("rope_scaling", dict, {})
    fields = ConfigFields(older or newer, f"{config.where}, {'rope_scaling' if older else 'rope_parameters'}")
    base = fields.take("rope_theta", float, config.take("rope_theta", float, default_base))
    kind = fields.take("rope_type", str, fields.take("type", str, "default"))
    for block in (config, fields):
        block.require("partial_rotary_factor", 1.0)
    if kind == "default":
        rope = Rope(base)
    elif kind == "linear":
        rope = Rope(base, fields.take("factor", float))
    elif kind == "llama3":
        low, high = fields.take("low_freq_factor", float), fields.take("high_freq_factor", float)
        bands = Llama3Bands(low, high, fields.take("original_max_position_embeddings", int, context))
        rope = Rope(base, fields.take("factor", float), bands)
    else:
        raise UserError(f"{fields.where}: rope_type={kind!r} is not supported; default, linear and llama3 are")
    if fields.left():
        raise UserError(f"{fields.where}: {', '.join(fields.left())} is not supported with rope_type={kind!r}")
    return rope
