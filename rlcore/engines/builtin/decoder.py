"""The engine's copy of the model: the forward pass of any `Architecture`, on one device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import EMBEDDING, FINAL_NORM, OUTPUT, Slice, as_index, tensor_rules
from rlcore.layers.decoding import Decode, Forward, Function, Prefill, Weights, linear
from rlcore.layers.tensors import Index, hf_name


class _Loaded(NamedTuple):
    embedding: Tensor
    sublayers: list[tuple[Function, Forward]]  # each with the norm before it
    final_norm: Function
    head: Function


class Decoder:
    """It never reads a checkpoint: all its weights come through `load`."""

    def __init__(self, model: Architecture, usable_vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._usable_vocab = usable_vocab
        self._loaded: _Loaded | None = None

    def unload(self) -> None:
        self._loaded = None

    def load(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        self.unload()
        model, sublayers = self.model, []
        weights = Weights(self._receive(stream), model.norm_eps, model.zero_centered_norms)
        for number, layer in enumerate(model.decoder_layers):
            own = weights.at(number)
            sublayers += [(own.norm(sublayer.norm_key), sublayer.decoder(own)) for sublayer in layer]
        embedding = weights.take(EMBEDDING)
        head = embedding if model.tied else weights.take(OUTPUT)
        self._loaded = _Loaded(embedding, sublayers, weights.norm(FINAL_NORM), linear(head[: self._usable_vocab]))

    def _receive(self, stream: Iterable[tuple[Slice, Tensor]]) -> dict[tuple[str, Index], Tensor]:
        """A rule's sources are stacked whole (q, k, v; gate, up), so one product serves them all."""
        tensors, by_hf_name = {}, {}
        for rule in tensor_rules(self.model):
            rows = [shape[0] for shape in rule.sources.values()]
            for index in rule.indices():
                weight = tensors[rule.key, index] = torch.empty(rule.shape, dtype=self.dtype, device=self.device)
                for name, part in zip(rule.sources, weight.split(rows), strict=True):
                    by_hf_name[hf_name(name, index)] = part
        for piece, values in stream:
            by_hf_name[piece.hf_name][as_index(piece.hf_region)].copy_(values)
        return tensors

    def hidden_states(self, ids: Tensor, step: Prefill | Decode) -> Tensor:
        """[tokens, hidden], before the final norm, for ids [tokens]."""
        assert self._loaded
        hidden = functional.embedding(ids, self._loaded.embedding)
        if self.model.embedding_scale != 1:
            hidden *= torch.tensor(self.model.embedding_scale, dtype=self.dtype)  # rounded, as in transformers
        for norm, sublayer in self._loaded.sublayers:
            hidden += sublayer(norm(hidden), step)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, usable vocabulary]"""
        assert self._loaded
        return self._loaded.head(self._loaded.final_norm(hidden))
