"""What receivers ask of a stream of slices, and what they do with it."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rlcore.core.errors import OutOfSync
from rlcore.families.slice_map import Region, Slice, SliceMap, as_index, numel_of

WeightStream = Iterator[tuple[Slice, Tensor]]  # a tensor is valid until the next is taken
NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Needs:
    """The parts of the Hugging Face tensors that one rank must receive. They may come in any order."""

    regions: dict[str, tuple[Region, ...]]  # those of one tensor do not overlap
    # It must put these tensors together before it can use them, so they come a few at a time, in the slice map's order.
    assembled: frozenset[str] = frozenset()

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements, by tensor."""
        return {name: sum(map(numel_of, regions)) for name, regions in self.regions.items()}

    @classmethod
    def everything(cls, slice_map: SliceMap, *, assembled: bool = False) -> "Needs":
        regions: dict[str, tuple[Region, ...]] = {
            name: (tuple(map(range, shape)),) for name, shape in slice_map.hf_shapes.items()
        }
        return cls(regions, frozenset(regions if assembled else ()))


def checked_for_completeness(stream: WeightStream, needs: Needs) -> WeightStream:
    """Fails at its end, unless it held all that was needed exactly once."""
    missing, seen, repeated = needs.sizes.copy(), set(), set()
    for piece, values in stream:
        name, numel = piece.hf_name, values.numel()
        missing[name] = missing.get(name, 0) - numel
        if numel != needs.sizes.get(name):  # one part of several: it must not come twice in place of another
            if (name, piece.hf_region) in seen:
                repeated.add(name)
            seen.add((name, piece.hf_region))
        yield piece, values
    if wrong := [name for name, count in missing.items() if count or name in repeated]:
        raise OutOfSync(f"the weight sync did not deliver exactly one copy of {', '.join(wrong[:5])}")


def whole_tensors(
    stream: WeightStream, slice_map: SliceMap, names: Iterable[str] | None = None, device: torch.device | str = "cpu"
) -> NamedTensors:
    """Put the slices together into new Hugging Face tensors: all of them in the slice map's order, or `names`."""
    waiting = deque(slice_map.hf_shapes if names is None else names)
    missing = {name: math.prod(slice_map.hf_shapes[name]) for name in waiting}
    begun: dict[str, Tensor] = {}
    for piece, values in stream:
        if (name := piece.hf_name) not in begun:
            begun[name] = torch.empty(slice_map.hf_shapes[name], dtype=values.dtype, device=device)
        begun[name][as_index(piece.hf_region)].copy_(values)
        missing[name] -= piece.numel
        while waiting and not missing[waiting[0]]:
            yield waiting[0], begun.pop(waiting.popleft())
    if waiting:
        raise OutOfSync(f"the weight sync did not deliver {waiting[0]} whole")
