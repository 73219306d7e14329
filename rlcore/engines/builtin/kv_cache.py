"""The built-in engine's cache: one copy of each prompt's keys and values, and each reply's own beside it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rlcore.core.devices import on_device
from rlcore.layers.decoding import LayerCache
from rlcore.layers.kind import CacheShape

_GRAIN = 32  # lengths grow in these steps, so that the cache is seldom moved and kernels see few shapes


class Shape(NamedTuple):
    rows: int
    length: int

    @property
    def capacity(self) -> int:
        return -(-self.length // _GRAIN) * _GRAIN

    @property
    def tokens(self) -> int:
        return self.rows * self.capacity


class CacheRows:
    """For each layer, dense tensors with a row for each prompt or each reply. The rows in use come first."""

    def __init__(self, shapes: list[CacheShape], dtype: torch.dtype, device: torch.device) -> None:
        self.shape = Shape(0, 0)
        self.layers = []
        for (parts, heads, width), state in shapes:
            tokens = torch.zeros((parts, 0, heads, 0, width), dtype=dtype, device=device)
            self.layers.append(LayerCache(tokens, torch.zeros((0, *state), dtype=torch.float32, device=device)))

    def resize(self, shape: Shape) -> None:
        """Keeps what fits. Goes layer by layer, so that only one layer exists twice."""
        if self.shape == (shape.rows, shape.capacity):
            return
        rows, length = min(shape.rows, self.shape.rows), min(shape.capacity, self.shape.length)
        for index, old in enumerate(self.layers):
            parts, _, heads, _, width = old.tokens.shape
            tokens = old.tokens.new_zeros((parts, shape.rows, heads, shape.capacity, width))
            tokens[:, :rows, :, :length] = old.tokens[:, :rows, :, :length]
            states = old.states.new_zeros((shape.rows, *old.states.shape[1:]))
            if states.numel():
                states[:rows] = old.states[:rows]
            self.layers[index] = LayerCache(tokens, states)
        self.shape = Shape(shape.rows, shape.capacity)

    def move(self, sources: list[int], destinations: list[int]) -> None:
        if not sources:
            return
        source, destination = on_device(np.array([sources, destinations]), self.layers[0].tokens.device)
        for tokens, states in self.layers:
            if tokens.numel():
                tokens.index_copy_(1, destination, tokens.index_select(1, source))
            if states.numel():
                states.index_copy_(0, destination, states.index_select(0, source))


@dataclass(frozen=True)
class KVCache:
    prompts: CacheRows
    responses: CacheRows

    def fit(self, prompts: Shape, responses: Shape) -> None:
        """Both parts are resized together, the shrinking one first, so the total is one that the engine admitted."""
        wanted = [(self.prompts, prompts), (self.responses, responses)]
        if any(part.shape.rows < shape.rows or part.shape.length != shape.capacity for part, shape in wanted):
            for part, shape in sorted(wanted, key=lambda pair: pair[1].tokens - pair[0].shape.tokens):
                part.resize(shape)
