"""The engine's keys and values: one copy of each prompt's, and each sequence's own beside it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlcore.families.architecture import Architecture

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


class Slab:
    """Per layer, a dense tensor [2, rows, kv_heads, capacity, head_dim]. The rows in use come first."""

    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        empty = torch.zeros((2, 0, model.kv_heads, 0, model.head_dim), dtype=dtype, device=device)
        self.layers = [empty] * model.layers

    @property
    def shape(self) -> Shape:
        return Shape(rows=self.layers[0].shape[1], length=self.layers[0].shape[3])

    def resize(self, shape: Shape) -> None:
        """Keeps what fits. Goes layer by layer, so that only one layer exists twice."""
        if self.shape == (shape.rows, shape.capacity):
            return
        rows, length = min(shape.rows, self.shape.rows), min(shape.capacity, self.shape.length)
        for index, old in enumerate(self.layers):
            new = old.new_zeros((2, shape.rows, old.shape[2], shape.capacity, old.shape[4]))
            new[:, :rows, :, :length] = old[:, :rows, :, :length]
            self.layers[index] = new

    def move(self, sources: list[int], destinations: list[int]) -> None:
        if sources:
            source, destination = torch.tensor([sources, destinations], device=self.layers[0].device)
            for layer in self.layers:
                layer.index_copy_(1, destination, layer.index_select(1, source))


@dataclass(frozen=True)
class KVCache:
    prompts: Slab
    responses: Slab

    def fit(self, prompts: Shape, responses: Shape) -> None:
        """Both slabs take their new shapes together, so the total is always one that the engine admitted."""
        wanted = [(self.prompts, prompts), (self.responses, responses)]
        if any(slab.shape.rows < shape.rows or slab.shape.length != shape.capacity for slab, shape in wanted):
            for slab, shape in sorted(wanted, key=lambda pair: pair[1].tokens - pair[0].shape.tokens):
                slab.resize(shape)

    def keys_and_values(self, layer: int, prompts: int, responses: int) -> tuple[Tensor, Tensor]:
        return self.prompts.layers[layer][:, :prompts], self.responses.layers[layer][:, :responses]
