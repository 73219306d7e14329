"""What receivers do with a stream of slices."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from rlcore.core.errors import RunError
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import as_index
from rlcore.weights.sharding_manager import WeightStream


def checked_for_completeness(stream: WeightStream, model: Architecture) -> WeightStream:
    """Fails at its end, unless it held every tensor of the model exactly once."""
    missing = {name: math.prod(shape) for name, shape in model.hf_shapes().items()}
    for piece, values in stream:
        missing[piece.hf_name] -= piece.numel
        yield piece, values
    if wrong := [name for name, count in missing.items() if count]:
        raise RunError(f"the weight sync did not deliver exactly one copy of {', '.join(wrong[:5])}")


def whole_tensors(
    stream: WeightStream, model: Architecture, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Put the slices together into Hugging Face tensors. Each is valid until the next is taken."""
    shapes = model.hf_shapes()
    buffer = torch.empty(max(map(math.prod, shapes.values())), dtype=dtype, device=device)
    for name, pieces in groupby(stream, key=lambda item: item[0].hf_name):
        whole = buffer[: math.prod(shapes[name])].view(shapes[name])
        missing = whole.numel()
        for piece, values in pieces:
            whole[as_index(piece.hf_region)].copy_(values)
            missing -= piece.numel
        if missing:  # the buffer would pass an earlier tensor's values off as this one's
            raise RunError(f"the weight sync did not deliver {name} whole")
        yield name, whole
