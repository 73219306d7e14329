"""Loading a stream of slices into vLLM, through the calls that its own transfer engines use.

vLLM traces its model's loaders once, on tensors without data. That load plan says which region of each Hugging Face
tensor this rank holds, and where in its memory. A tensor that a loader transforms has no such place, so it is received
whole and handed to the loader. Around each sync, vLLM undoes and redoes its post-processing of the weights.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from rlcore.compat.vllm import repack_experts
from rlcore.compat.vllm_models import DERIVED_WEIGHTS
from rlcore.core.errors import OutOfSync
from rlcore.families.slice_map import Region, SliceMap, index_within, overlap
from rlcore.weights.streams import Needs, WeightStream, whole_tensors

_Places = list[tuple[Region, Tensor]]  # regions of one Hugging Face tensor, each with a view of vLLM's memory


class WeightLoader:
    """Build it while vLLM is awake. Its views stay valid, because a sleep keeps the addresses of the weights."""

    def __init__(self, model: Any, config: Any, slice_map: SliceMap, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._config, self._slice_map, self._device = model, config, slice_map, device
        with self._reloading():
            self._places, written = _direct_places(model, slice_map, dtype)
            self._padding = _vocabulary_padding(model)
            written.update({weight: padding.numel() for weight, padding in self._padding.items()})
            self._left_to_loaders = _not_fully_written(model, written)
            self._addresses = _addresses(model)
        self._assembled = [name for name in slice_map.hf_shapes if name not in self._places]
        direct = {name: tuple(dict.fromkeys(region for region, _ in own)) for name, own in self._places.items()}
        regions = Needs.everything(slice_map).regions | direct
        self.needs = Needs({name: own for name, own in regions.items() if own}, frozenset(self._assembled))

    @torch.no_grad()
    def load(self, stream: WeightStream) -> None:
        """If the stream brings all of `needs`, then either every element of every parameter is written, or it fails."""
        with self._reloading():
            if moved := [name for name, own in _addresses(self._model).items() if own != self._addresses.get(name)]:
                raise OutOfSync(f"vLLM has moved its {', '.join(moved[:5])}, so the weight sync would write elsewhere")
            marked = {name: weight for name, weight in self._left_to_loaders.items() if _can_be_marked(weight)}
            for weight in marked.values():
                weight.fill_(math.nan)
            for padding in self._padding.values():
                padding.zero_()
            tensors = whole_tensors(self._without_direct(stream), self._slice_map, self._assembled, self._device)
            named = ((self._slice_map.model.saved_name(name), own) for name, own in tensors)
            loaded = self._model.load_weights(named) if self._assembled else ()
            deque(named, maxlen=0)  # to the stream's end, where its checks are
            missed = [name for name in self._left_to_loaders if name not in loaded]
            if missed := missed or _holding_nan(marked):
                raise OutOfSync(f"the weight sync left vLLM's {', '.join(missed[:5])} without values")

    def _without_direct(self, stream: WeightStream) -> WeightStream:
        """Writes the slices that have a place, and passes the others on."""
        for piece, values in stream:
            if (places := self._places.get(piece.hf_name)) is None:
                yield piece, values
                continue
            for region, place in places:
                if region == piece.hf_region:
                    place.copy_(values)
                elif all(common := overlap(region, piece.hf_region)):
                    place[index_within(region, common)].copy_(values[index_within(piece.hf_region, common)])

    @contextmanager
    def _reloading(self) -> Iterator[None]:
        """Inside, every weight has the layout that its loader expects."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        with set_current_vllm_config(self._config):
            start_reload(self._model)
            yield
            finish_reload(self._model, self._config.model_config, self._device)
            repack_experts(self._model, self._device)


def _direct_places(model: Any, slice_map: SliceMap, dtype: torch.dtype) -> tuple[dict[str, _Places], Counter[Tensor]]:
    """For the tensors that need no loader; and how many elements of each of vLLM's tensors those places have.

    vLLM gives no two places the same memory, so a tensor is fully written if the count reaches its size.
    """
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload import plan_loads

    saved = {name: slice_map.model.saved_name(name) for name in slice_map.hf_shapes}
    declared = [
        ParamMeta(saved[name], torch.float32 if name in slice_map.fixed_names else dtype, shape)
        for name, shape in slice_map.hf_shapes.items()
    ]
    found, written = dict[str, _Places](), Counter[Tensor]()
    try:
        plan = plan_loads(model, declared)
    except RuntimeError:  # its loaders cannot be traced, such as those that combine several tensors
        return found, written
    for name, saved_name in saved.items():
        if (destinations := plan.get_dest(saved_name)) is None:
            continue
        places = [(_region_of(box), place) for box, place in destinations]
        if _takes_slices(places):
            found[name] = places
            for write, (_, place) in zip(plan.entries[saved_name].writes, places, strict=True):
                written[getattr(model.get_submodule(write.module), write.tensor)] += place.numel()
    return found, written


@functools.cache  # equal regions are then one object, and pickled once
def _region_of(box: tuple[tuple[int, int], ...]) -> Region:
    return tuple(range(*ends) for ends in box)


def _takes_slices(places: _Places) -> bool:
    """Not if a loader splits an axis of its region, or reads regions that overlap."""
    has_same_shapes = all(tuple(map(len, region)) == place.shape for region, place in places)
    return has_same_shapes and not any(all(overlap(*two)) for two in combinations({own for own, _ in places}, 2))


def _vocabulary_padding(model: Any) -> dict[Tensor, Tensor]:
    """The rows beyond the vocabulary, which vLLM's loader would zero, and its load plan leaves out."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    tables = (module for module in model.modules() if isinstance(module, VocabParallelEmbedding))
    return {
        weight: weight.data[table.shard_indices.num_org_elements :]
        for table in tables
        for weight in table.parameters(recurse=False)
    }


def _not_fully_written(model: Any, written: Counter[Tensor]) -> dict[str, Tensor]:
    """vLLM zeroes the padding of its other weights itself, and does not count it."""
    from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

    return {
        name: weight
        for name, weight in model.named_parameters()
        if written[weight] < get_tensor_load_numel(weight) and not name.endswith(DERIVED_WEIGHTS)
    }


def _addresses(model: Any) -> dict[str, int]:
    return {name: own.data_ptr() for name, own in model.named_parameters() if not name.endswith(DERIVED_WEIGHTS)}


def _can_be_marked(weight: Tensor) -> bool:
    """With NaN, which then shows every element that its loader has left out. Padding would keep the mark."""
    return weight.is_floating_point() and not getattr(weight, "fill_on_reload", False)


def _holding_nan(weights: dict[str, Tensor]) -> list[str]:
    flags = torch.stack([weight.max().isnan() for weight in weights.values()]).tolist() if weights else []
    return [name for name, has_nan in zip(weights, flags, strict=True) if has_nan]
