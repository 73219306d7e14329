"""The engine's copy of the model: the forward pass of any `Architecture`, on one device."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.families import tensors as keys
from rlcore.families.architecture import Architecture, Experts
from rlcore.families.rope import rotate
from rlcore.families.slice_map import Slice, as_index
from rlcore.families.tensors import Index, hf_name, tensor_rules

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_TYPICAL_ROWS = 32
_LEAST_PACKED = 2**17  # fp32 elements; for less, MKL is done before oneDNN has chosen a kernel
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class Decoder:
    """It never reads a checkpoint: all its weights come through `load`."""

    def __init__(self, model: Architecture, usable_vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._usable_vocab = usable_vocab
        self._weights: dict[tuple[str, Index], Tensor] = {}

    def unload(self) -> None:
        self._weights.clear()

    def load(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        self.unload()
        self._receive(stream)
        head = self._weights[keys.EMBEDDING if self.model.tied else keys.OUTPUT, ()]
        self._weights[keys.OUTPUT, ()] = head[: self._usable_vocab]
        for (key, index), weight in self._weights.items():
            if key == keys.ROUTER:
                self._weights[key, index] = weight.float()
            elif "norm" in key and self.model.zero_centered_norms:
                self._weights[key, index] = weight.float() + 1  # bf16 would round the sum
            elif key != keys.EMBEDDING and _is_worth_packing(weight):
                # With few rows, laying a weight out for oneDNN takes as long as the product, so it is done once.
                self._weights[key, index] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    def _receive(self, stream: Iterable[tuple[Slice, Tensor]]) -> None:
        """A rule's sources are stacked whole (q, k, v; gate, up), so one product serves them all."""
        by_hf_name: dict[str, Tensor] = {}
        for rule in tensor_rules(self.model):
            rows = [shape[0] for shape in rule.sources.values()]
            for index in rule.indices():
                weight = self._weights[rule.key, index] = torch.empty(rule.shape, dtype=self.dtype, device=self.device)
                for name, part in zip(rule.sources, weight.split(rows), strict=True):
                    by_hf_name[hf_name(name, index)] = part
        for piece, values in stream:
            by_hf_name[piece.hf_name][as_index(piece.hf_region)].copy_(values)

    def hidden_states(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """[tokens, hidden], before the final norm, for ids and positions [tokens]."""
        model, tables = self.model, self.model.rope_tables(positions, self.dtype)
        hidden = functional.embedding(ids, self._weights[keys.EMBEDDING, ()])
        if model.embedding_scale != 1:
            hidden *= torch.tensor(model.embedding_scale, dtype=self.dtype)  # rounded, as in transformers
        for layer, own in enumerate(model.attention):
            index = (layer,)
            query, key, value = self._heads(hidden, index, tables[own.rope])
            hidden += self._output(attention(layer, query, key, value).flatten(1), keys.ATTENTION_OUT, index)
            normed = self._norm(hidden, keys.GATE_UP + keys.INPUT_NORM, index)
            if model.experts and (keys.ROUTER, index) in self._weights:
                hidden += self._mixture(normed, model.experts, layer)
            else:
                hidden += self._output(self._gated(normed, keys.GATE_UP, index), keys.DOWN, index)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, usable vocabulary]"""
        return _linear(self._norm(hidden, keys.FINAL_NORM, ()), self._weights[keys.OUTPUT, ()], None)

    def _heads(self, hidden: Tensor, index: Index, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        model, counts = self.model, [self.model.heads, self.model.kv_heads]
        qkv = self._linear(self._norm(hidden, keys.QKV + keys.INPUT_NORM, index), keys.QKV, index)
        unrotated, value = qkv.unflatten(1, (-1, model.head_dim)).tensor_split([-model.kv_heads], dim=1)
        if model.qk_norm:
            parts = zip(unrotated.split(counts, dim=1), (keys.QUERY_NORM, keys.KEY_NORM), strict=True)
            unrotated = torch.cat([self._norm(part, norm, index) for part, norm in parts], dim=1)
        query, key = rotate(unrotated, *tables).split(counts, dim=1)
        return query, key, value

    def _mixture(self, hidden: Tensor, experts: Experts, layer: int) -> Tensor:
        probabilities = functional.linear(hidden.float(), self._weights[keys.ROUTER, (layer,)]).softmax(-1)
        weights, chosen = probabilities.topk(experts.per_token)
        if experts.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        output, counts = torch.zeros_like(hidden), chosen.flatten().bincount().tolist()
        for expert, choices in enumerate(chosen.flatten().argsort(stable=True).split(counts)):
            if len(choices):
                tokens, index = choices // experts.per_token, (layer, expert)
                inner = self._gated(hidden[tokens], keys.EXPERT_GATE_UP, index).mul_(weights.flatten()[choices, None])
                output.index_add_(0, tokens, self._linear(inner, keys.EXPERT_DOWN, index))
        return output

    def _gated(self, hidden: Tensor, key: str, index: Index) -> Tensor:
        gate, up = self._linear(hidden, key, index).chunk(2, dim=1)
        return _ACTIVATIONS[self.model.activation](gate).mul_(up)

    def _output(self, inner: Tensor, key: str, index: Index) -> Tensor:
        output = self._linear(inner, key, index)
        return self._norm(output, key + keys.OUTPUT_NORM, index) if self.model.output_norms else output

    def _norm(self, hidden: Tensor, key: str, index: Index) -> Tensor:
        weight = self._weights[key, index]
        return functional.rms_norm(hidden.to(weight.dtype), weight.shape, weight, self.model.norm_eps).to(self.dtype)

    def _linear(self, hidden: Tensor, key: str, index: Index) -> Tensor:
        return _linear(hidden, self._weights[f"{key}.weight", index], self._weights.get((f"{key}.bias", index)))


def _is_worth_packing(weight: Tensor) -> bool:
    if weight.ndim != 2 or weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.numel() >= _LEAST_PACKED and torch.backends.mkl.is_available()


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.is_mkldnn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
        return product
    return functional.linear(hidden, weight, bias)
