"""The engine's copy of the model: the forward pass of any `Architecture`, on one device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.core.layout import Layout
from rlcore.core.routes import ExpertIds, expert_dtype
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, as_index
from rlcore.kernels.cases import Attention, CachedAttention, Case, Norming
from rlcore.layers.decoding import Decode, Forward, Function, Prefill, RMSNorm, Weights, linear
from rlcore.layers.tensors import EMBEDDING, FINAL_NORM, OUTPUT, Index


def decoder_cases(model: Architecture, device: torch.device) -> list[Case]:
    """The passes that a decoder runs. Only CPUs have a fused form of the attention in a decode step."""
    cases = model.kernel_cases(Layout(1, 1, (model.layers,)))
    if device.type != "cpu":
        return cases
    cached = [CachedAttention(case) for case in cases if isinstance(case, Attention)]
    return [*cases, *cached, *(case for sublayer in model.sublayers for case in sublayer.decoding_cases())]


class _Loaded(NamedTuple):
    embedding: Tensor
    sublayers: list[tuple[RMSNorm, Forward]]  # each with the norm before it
    final_norm: RMSNorm
    head: Function


class Decoder:
    """It never reads a checkpoint: all its weights come through `load`."""

    def __init__(
        self,
        model: Architecture,
        usable_vocab: int,
        dtype: torch.dtype,
        device: torch.device,
        records_routes: bool = False,
    ) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.cache_shapes = [layer.mixer.cache_shape() for layer in model.decoder_layers]
        self.records_routes = records_routes
        self._usable_vocab = usable_vocab
        self._loaded: _Loaded | None = None

    def unload(self) -> None:
        self._loaded = None

    def load(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        self.unload()
        model, sublayers = self.model, []
        weights = Weights(self._receive(stream), Norming(model.norm_eps, float(model.zero_centered_norms)))
        for number, layer in enumerate(model.decoder_layers):
            own = weights.at(number)
            sublayers += [(own.norm(sublayer.norm_key), sublayer.decoder(own)) for sublayer in layer]
        embedding = weights.take(EMBEDDING)
        head = embedding if model.tied else weights.take(OUTPUT)
        self._loaded = _Loaded(embedding, sublayers, weights.norm(FINAL_NORM), linear(head[: self._usable_vocab]))

    def _receive(self, stream: Iterable[tuple[Slice, Tensor]]) -> dict[tuple[str, Index], Tensor]:
        """A rule's sources share a tensor (q, k, v; gate, up), so one product serves them all."""
        tensors, by_hf_name = {}, dict[str, Tensor]()
        for rule in self.model.tensor_rules():
            dtype = torch.float32 if rule.fixed else self.dtype
            for index in rule.indices():
                weight = tensors[rule.key, index] = torch.empty(rule.shape, dtype=dtype, device=self.device)
                by_hf_name |= {rule.hf_name(name, index): weight for name in rule.sources}
        for piece, values in stream:
            by_hf_name[piece.hf_name][as_index(piece.region)].copy_(values)
        return tensors

    def hidden_states(self, ids: Tensor, step: Prefill | Decode, wanted: Tensor | None = None) -> Tensor:
        """[tokens, hidden], after the final norm, for ids [tokens]. `wanted` selects some of the tokens."""
        assert self._loaded
        hidden, update = functional.embedding(ids, self._loaded.embedding), None
        if self.model.embedding_scale != 1:
            hidden *= torch.tensor(self.model.embedding_scale, dtype=self.dtype)  # rounded, as in transformers
        for number, (norm, sublayer) in enumerate(self._loaded.sublayers, 1):
            hidden, normed = norm.of_sum(hidden, update)
            # The last sublayer treats each token alone, so it skips the others, unless their routes are asked for.
            if wanted is not None and number == len(self._loaded.sublayers) and step.experts is None:
                hidden, normed, wanted = hidden[wanted], normed[wanted], None
            update = sublayer(normed, step)
        normed = self._loaded.final_norm.of_sum(hidden, update)[1]
        return normed if wanted is None else normed[wanted]

    def chosen_experts(self, step: Prefill | Decode) -> ExpertIds:
        """After `hidden_states`, for a step that has asked for them."""
        assert step.experts
        experts = max(layer.feed_forward.experts for layer in self.model.decoder_layers)
        return torch.stack(step.experts, 1).cpu().numpy().astype(expert_dtype(experts))

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, usable vocabulary]"""
        assert self._loaded
        return self._loaded.head(hidden)
