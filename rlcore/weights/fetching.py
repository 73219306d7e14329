"""How a sender obtains the slices that it sends. With sharded parameters, other ranks hold most of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.formats.stored_weights import Read

Fetch = Callable[[], None]


@dataclass(frozen=True)
class FetchingRead:
    """A `Read` of sharded parameters. It reads only the slices that it fetched last."""

    read: Read
    plan_fetch: Callable[[Sequence[Slice]], Fetch]

    def __call__(self, piece: Slice) -> Tensor:
        return self.read(piece)


def plan_fetch(read: Read, pieces: Sequence[Slice]) -> Fetch:
    """Call the result each time before this rank reads those `pieces`, which lie in `SliceMap.held_at`.

    With sharded parameters both calls are collectives, so every trainer rank makes them, also with no pieces.
    """
    return read.plan_fetch(pieces) if isinstance(read, FetchingRead) else lambda: None
