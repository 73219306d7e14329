"""What receivers do with a stream of slices."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from rlcore.core.errors import OutOfSync
from rlcore.families.slice_map import Slice, SliceMap, as_index
from rlcore.layers.tensors import Shape

WeightStream = Iterator[tuple[Slice, Tensor]]  # a tensor is valid until the next is taken
NamedTensors = Iterator[tuple[str, Tensor]]


def checked_for_completeness(stream: WeightStream, slice_map: SliceMap) -> WeightStream:
    """Fails at its end, unless it held every tensor of the model exactly once."""
    missing = {name: math.prod(shape) for name, shape in slice_map.hf_shapes.items()}
    for piece, values in stream:
        missing[piece.hf_name] -= piece.numel
        yield piece, values
    if wrong := [name for name, count in missing.items() if count]:
        raise OutOfSync(f"the weight sync did not deliver exactly one copy of {', '.join(wrong[:5])}")


def whole_tensors(stream: WeightStream, slice_map: SliceMap) -> NamedTensors:
    """Put the slices together into new Hugging Face tensors, in the CPU's memory."""
    return _assembled(stream, slice_map, lambda shape, dtype: torch.empty(shape, dtype=dtype))


def whole_tensors_in_turn(
    stream: WeightStream, slice_map: SliceMap, dtype: torch.dtype, device: torch.device
) -> NamedTensors:
    """Likewise, but in one buffer on the device: each is valid until the next is taken."""
    buffer = torch.empty(max(map(math.prod, slice_map.hf_shapes.values())), dtype=dtype, device=device)

    def room(shape: Shape, own: torch.dtype) -> Tensor:
        """Only the small fixed tensors have another dtype."""
        return buffer[: math.prod(shape)].view(shape) if own == dtype else buffer.new_empty(shape, dtype=own)

    return _assembled(stream, slice_map, room)


def _assembled(stream: WeightStream, slice_map: SliceMap, room: Callable[[Shape, torch.dtype], Tensor]) -> NamedTensors:
    for (name, dtype), pieces in groupby(stream, key=lambda item: (item[0].hf_name, item[1].dtype)):
        whole = room(slice_map.hf_shapes[name], dtype)
        missing = whole.numel()
        for piece, values in pieces:
            whole[as_index(piece.hf_region)].copy_(values)
            missing -= piece.numel
        if missing:  # whatever was in that memory would pass for this tensor's values
            raise OutOfSync(f"the weight sync did not deliver {name} whole")
        yield name, whole
