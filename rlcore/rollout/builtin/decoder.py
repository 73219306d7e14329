"""The engine's copy of the model: the forward pass of any `Architecture`, on one device."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.core.errors import RunError
from rlcore.families import architecture as keys
from rlcore.families.architecture import Architecture
from rlcore.families.rope import rotate
from rlcore.families.slice_map import Slice, as_index

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Decoder:
    """It never reads a checkpoint: all its weights come through `load`."""

    def __init__(self, model: Architecture, usable_vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._usable_vocab = usable_vocab
        # A rule's sources are stacked whole (q, k, v; gate, up), so one product serves them all.
        self._weights: dict[tuple[str, int | None], Tensor] = {}
        self._by_hf_name: dict[str, Tensor] = {}
        for rule in model.tensors:
            shapes = list(rule.sources.values())
            rows = [shape[0] for shape in shapes]
            for layer in range(model.layers) if rule.key.startswith(keys.LAYERS) else [None]:
                weight = torch.full((sum(rows), *shapes[0][1:]), torch.nan, dtype=dtype, device=device)
                self._weights[rule.key, layer] = weight
                for name, part in zip(rule.sources, weight.split(rows), strict=True):
                    self._by_hf_name[name.format(layer=layer)] = part

    def load(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        missing = {name: weight.numel() for name, weight in self._by_hf_name.items()}
        for piece, values in stream:
            self._by_hf_name[piece.hf_name][as_index(piece.hf_region)].copy_(values)
            missing[piece.hf_name] -= piece.numel
        if wrong := [name for name, count in missing.items() if count]:
            raise RunError(f"the weight sync did not deliver exactly one copy of {', '.join(wrong[:5])}")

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
        weight = self._weights[keys.EMBEDDING if self.model.tied else keys.OUTPUT, None]
        return functional.linear(self._norm(hidden, keys.FINAL_NORM, None), weight[: self._usable_vocab])

    def _norm(self, hidden: Tensor, key: str, layer: int | None) -> Tensor:
        return functional.rms_norm(hidden, (self.model.hidden,), self._weights[key, layer], self.model.norm_eps)

    def _linear(self, hidden: Tensor, key: str, layer: int) -> Tensor:
        weight, bias = self._weights[f"{key}.weight", layer], self._weights.get((f"{key}.bias", layer))
        return functional.linear(hidden, weight, bias)
