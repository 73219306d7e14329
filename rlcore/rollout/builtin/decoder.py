"""The engine's copy of the model: the forward pass of any `Architecture`, on one device."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.families import architecture as keys
from rlcore.families.architecture import Architecture
from rlcore.families.rope import rotate
from rlcore.families.slice_map import Slice, as_index

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_TYPICAL_ROWS = 32


class Decoder:
    """It never reads a checkpoint: all its weights come through `load`."""

    def __init__(self, model: Architecture, usable_vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._usable_vocab = usable_vocab
        self._weights: dict[tuple[str, int | None], Tensor] = {}

    def unload(self) -> None:
        self._weights.clear()

    def load(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        self.unload()
        self._receive(stream)
        head = self._weights[keys.EMBEDDING if self.model.tied else keys.OUTPUT, None]
        self._weights[keys.OUTPUT, None] = head[: self._usable_vocab]
        if self.device.type == "cpu" and self.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            # With few rows, laying a weight out for oneDNN takes as long as the product, so it is done once.
            for place, weight in self._weights.items():
                if weight.ndim == 2 and place[0] != keys.EMBEDDING:
                    self._weights[place] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    def _receive(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        """A rule's sources are stacked whole (q, k, v; gate, up), so one product serves them all."""
        by_hf_name: dict[str, Tensor] = {}
        for rule in self.model.tensors:
            shapes = list(rule.sources.values())
            rows = [shape[0] for shape in shapes]
            for layer in range(self.model.layers) if rule.key.startswith(keys.LAYERS) else [None]:
                weight = torch.empty((sum(rows), *shapes[0][1:]), dtype=self.dtype, device=self.device)
                self._weights[rule.key, layer] = weight
                for name, part in zip(rule.sources, weight.split(rows), strict=True):
                    by_hf_name[name.format(layer=layer)] = part
        for piece, values in stream:
            by_hf_name[piece.hf_name][as_index(piece.hf_region)].copy_(values)

    def hidden_states(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """[tokens, hidden], before the final norm, for ids and positions [tokens]."""
        model = self.model
        cos, sin = model.rope.tables(positions, model.head_dim, self.dtype)
        hidden = functional.embedding(ids, self._weights[keys.EMBEDDING, None])
        for layer in range(model.layers):
            qkv = self._linear(self._norm(hidden, f"{keys.QKV}.layer_norm_weight", layer), keys.QKV, layer)
            unrotated, value = qkv.unflatten(1, (-1, model.head_dim)).tensor_split([-model.kv_heads], dim=1)
            query, key = rotate(unrotated, cos, sin).split([model.heads, model.kv_heads], dim=1)
            hidden += self._linear(attention(layer, query, key, value).flatten(1), keys.ATTENTION_OUT, layer)
            normed = self._norm(hidden, f"{keys.GATE_UP}.layer_norm_weight", layer)
            gate, up = self._linear(normed, keys.GATE_UP, layer).chunk(2, dim=1)
            hidden += self._linear(functional.silu(gate).mul_(up), keys.DOWN, layer)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, usable vocabulary]"""
        return _linear(self._norm(hidden, keys.FINAL_NORM, None), self._weights[keys.OUTPUT, None], None)

    def _norm(self, hidden: Tensor, key: str, layer: int | None) -> Tensor:
        return functional.rms_norm(hidden, (self.model.hidden,), self._weights[key, layer], self.model.norm_eps)

    def _linear(self, hidden: Tensor, key: str, layer: int) -> Tensor:
        return _linear(hidden, self._weights[f"{key}.weight", layer], self._weights.get((f"{key}.bias", layer)))


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.is_mkldnn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
        return product
    return functional.linear(hidden, weight, bias)
