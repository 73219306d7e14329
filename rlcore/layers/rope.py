"""Rotary position embeddings, shared by the trainer and the built-in engine."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Llama3Bands:
    """Llama 3 slows only the frequencies that turn less than `high` times in the original context."""

    low: float
    high: float
    original_context: int

    def kept(self, frequencies: Tensor, base: float) -> Tensor:
        """For each frequency, from 0 where it is slowed in full to 1 where it stays."""
        turns = frequencies * self.original_context / (2 * math.pi)
        return ((turns - self.low) / (self.high - self.low)).clamp(0, 1)


@dataclass(frozen=True)
class YarnBands:
    """YaRN does the same, but blends by the channel's number instead of its turns."""

    low: float
    high: float
    original_context: int
    whole_channels: bool

    def kept(self, frequencies: Tensor, base: float) -> Tensor:
        channels = len(frequencies)
        first, last = (
            channels * math.log(self.original_context / (2 * math.pi * turns), base) for turns in (self.high, self.low)
        )
        if self.whole_channels:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * channels - 1)
        return 1 - ((torch.arange(channels) - first) / (last - first or 0.001)).clamp(0, 1)


@dataclass(frozen=True)
class Rope:
    base: float
    slowdown: float = 1.0
    bands: Llama3Bands | YarnBands | None = None
    amplitude: float = 1.0  # YaRN lengthens queries and keys
    fraction: float = 1.0  # of a head's channels that are turned, from its start

    def channels(self, head_dim: int) -> int:
        return int(head_dim * self.fraction)

    def turns(self, positions: Tensor, head_dim: int) -> Tensor:
        """The cosines and sines [tokens, 2, turned channels / 2] in fp32, for positions [tokens]."""
        angles = positions.float()[:, None] * _frequencies(self, self.channels(head_dim), positions.device)
        return torch.stack([angles.cos(), angles.sin()], 1).mul_(self.amplitude)


@functools.cache
def _frequencies(rope: Rope, channels: int, device: torch.device) -> Tensor:
    frequencies = 1.0 / rope.base ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    kept = rope.bands.kept(frequencies, rope.base) if rope.bands else torch.zeros_like(frequencies)
    return torch.lerp(frequencies / rope.slowdown, frequencies, kept).to(device)
