"""How a sender obtains the slices that it sends. With sharded parameters, other ranks hold most of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.formats.stored_weights import Read


@dataclass(frozen=True)
class FetchingRead:
    """A `Read` of sharded parameters. It reads only the slices that it fetched last."""

    read: Read
    fetch: Callable[[Sequence[Slice]], None]

    def __call__(self, piece: Slice) -> Tensor:
        return self.read(piece)


def prepare_to_read(read: Read, pieces: Sequence[Slice]) -> None:
    """Call it before each round of reads, with this rank's `pieces` of that round. They lie in `SliceMap.held_at`.

    With sharded parameters this is a collective, so every trainer rank calls it in every round, also with no pieces.
    The rank then keeps those pieces until the next call.
    """
    if isinstance(read, FetchingRead):
        read.fetch(pieces)
