"""A bucket as it travels: the bytes of its slices, and after them the checksums by which the receiver checks it."""

import zlib
from collections.abc import Generator

import torch
from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.formats.stored_weights import Read
from rlcore.weights.streams import WeightStream
from rlcore.weights.sync_plan import Bucket

_PARTS = 16  # each of a message's equal parts has a checksum, so that a fault can be traced to a few tensors
_WORD = torch.int64
_ALIGNMENT = 16  # of a slice, in bytes; copies on a GPU are then vectorised


class Message:
    """The layout of one bucket in a buffer of bytes. Both ends derive it from the plan."""

    def __init__(self, bucket: Bucket, dtype: torch.dtype) -> None:
        self.bucket, self._places, end = bucket, [], 0
        for piece in bucket.pieces:
            own = piece.dtype_in(dtype)
            self._places.append((piece, own, piece.shape, range(end, end + piece.numel * own.itemsize)))
            end += _rounded_up(piece.numel * own.itemsize, _ALIGNMENT)
        self._payload = _rounded_up(end, _PARTS * _WORD.itemsize)
        self.nbytes = self._payload + _PARTS * _WORD.itemsize
        contents = [(piece.hf_name, piece.hf_region) for piece in bucket.pieces]
        self._identity = zlib.crc32(repr((bucket.sender, bucket.receiver, contents)).encode())

    def pack(self, buffer: Tensor, read: Read, sync: int) -> None:
        for piece, place in self._slices(buffer, self._trailer(buffer), sync):
            place.copy_(read(piece))

    def unpack(self, buffer: Tensor, sync: int) -> Generator[tuple[Slice, Tensor], None, Tensor]:
        """Yields the slices, and returns whether each part is intact. That stays on the device, so nothing waits."""
        sums = torch.empty_like(self._trailer(buffer))
        yield from self._slices(buffer, sums, sync)
        return sums == self._trailer(buffer)

    def _slices(self, buffer: Tensor, sums: Tensor, sync: int) -> WeightStream:
        """Fills `sums` with the checksums of what the slices hold once the caller is done with them.

        The bucket's identity and the number of the sync are added, so that no other message can pass for this one.
        """
        parts, done = buffer[: self._payload].view(_WORD).view(_PARTS, -1), 0
        for piece, dtype, shape, span in self._places:
            yield piece, buffer[span.start : span.stop].view(dtype).view(shape)
            # A CPU sums a part twice as fast while its cache still has it. A GPU is best served by one kernel for all.
            if buffer.is_cpu and (complete := span.stop * _PARTS // self._payload) > done:
                sum_bits(parts[done:complete], sums[done:complete])
                done = complete
        sum_bits(parts[done:], sums[done:])
        sums += sync << 32 | self._identity

    def describe_damage(self, intact: list[bool]) -> str:
        size = self._payload // _PARTS
        damaged = [range(part * size, (part + 1) * size) for part, is_intact in enumerate(intact) if not is_intact]
        names = dict.fromkeys(
            piece.hf_name
            for piece, _, _, span in self._places
            if any(span.start < part.stop and part.start < span.stop for part in damaged)
        )
        first, *others = names or [self.bucket.pieces[-1].hf_name]  # else only the padding after it differs
        where = ", ".join([first, *others[:4]]) + f" and {len(others) - 4} more tensors" * (len(others) > 4)
        return f"from rank {self.bucket.sender} to rank {self.bucket.receiver} differ in the part with {where}"

    def _trailer(self, buffer: Tensor) -> Tensor:
        return buffer[self._payload : self.nbytes].view(_WORD)


def sum_bits(parts: Tensor, sums: Tensor) -> None:
    """Sums of integers wrap around, so they are exact in any order, and no bit is too small."""
    torch.sum(parts, 1, out=sums)


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step
