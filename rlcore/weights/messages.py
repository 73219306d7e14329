"""A bucket as it travels: the bytes of its slices, and after them the checksums by which the receiver checks it."""

import zlib

import torch
from torch import Tensor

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
        for piece, place in self.slices(buffer):
            place.copy_(read(piece))
        self._trailer(buffer).copy_(self.checksums(buffer, sync))

    def slices(self, buffer: Tensor) -> WeightStream:
        for piece, dtype, shape, span in self._places:
            yield piece, buffer[span.start : span.stop].view(dtype).view(shape)

    def checksums(self, buffer: Tensor, sync: int) -> Tensor:
        """Sums of the bits as integers. Those wrap around, so they are exact in any order, and no bit is too small.

        The bucket's identity and the number of the sync are added, so that no other message can pass for this one.
        """
        return buffer[: self._payload].view(_WORD).view(_PARTS, -1).sum(1) + (sync << 32 | self._identity)

    def intact_parts(self, buffer: Tensor, sync: int) -> Tensor:
        """A flag for each part. They stay on the device, so the host need not wait for the message."""
        return self.checksums(buffer, sync) == self._trailer(buffer)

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


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step
