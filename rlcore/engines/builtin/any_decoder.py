"""The engine's copy of a model that runs as transformers' own module."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlcore.engines.builtin.decoder import Decoder
from rlcore.families.any_decoder.architecture import AnyDecoder
from rlcore.families.any_decoder.decoding import in_step
from rlcore.families.any_decoder.forward import LoneSequence, logit_scaling, packed_hidden_states
from rlcore.families.slice_map import Slice, as_index
from rlcore.kernels.cases import Scoring
from rlcore.kernels.logit_scaling import LogitScaling
from rlcore.kernels.passes import Passes, passes_for
from rlcore.layers.decoding import Decode, Prefill
from rlcore.layers.kind import CacheShape


class TransformersDecoder(Decoder):
    model: AnyDecoder

    def __init__(self, model: AnyDecoder, usable_vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(model, usable_vocab, dtype, device)
        self._scaling = LogitScaling()  # the first load finds it, and the cache's shapes
        self._module: Any = None

    def unload(self) -> None:
        self._module = None

    def load(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        self.unload()
        module = self.model.build_module(self.dtype, self.device).requires_grad_(False)
        by_key = dict(module.named_parameters(remove_duplicate=False))
        for piece, values in stream:
            torch.atleast_1d(by_key[piece.key])[piece.index][as_index(piece.region)].copy_(values)
        if self.model.shares_prefixes and not self.cache_shapes:
            self._scaling = logit_scaling(module, self._note_cache_shape)
        self._module = module

    def _note_cache_shape(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, passes: Passes) -> Tensor:
        self.cache_shapes.append(CacheShape(per_token=(2, key.shape[1], key.shape[2])))
        return query

    def hidden_states(self, ids: Tensor, step: Prefill | Decode, wanted: Tensor | None = None) -> Tensor:
        hidden = packed_hidden_states(self._module, ids, step.positions, in_step(step))
        return hidden if wanted is None else hidden[wanted]

    def logits(self, hidden: Tensor) -> Tensor:
        head, usable = self._module.get_output_embeddings(), self._usable_vocab
        bias = None if head.bias is None else head.bias[:usable]
        return self._scaling(passes_for(hidden).linear(hidden, head.weight[:usable], bias))

    def lone_sequence(self, ids: Tensor) -> LoneSequence:
        return LoneSequence.of(self._module, ids, uses_cache=self.model.findings.uses_cache)

    def logits_of(self, sequences: Iterable[LoneSequence]) -> Tensor:
        """[sequences, usable vocabulary]"""
        return torch.stack([sequence.logits[: self._usable_vocab] for sequence in sequences])
