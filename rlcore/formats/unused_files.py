"""The files in which a Megatron checkpoint carries the tensors that are not trained, such as a vision tower's."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlcore.formats.checkpoint import checksum_or_error
from rlcore.formats.stored_weights import StoredWeights
from rlcore.formats.tensor_files import in_shards, write_safetensors

_COPIES = 2  # so that one damaged file does not spoil both of the newest checkpoints


def write_unused(weights: StoredWeights, folder: Path, shard_bytes: int) -> list[str]:
    """Returns the files' names."""
    names: list[str] = []
    for shard in in_shards(weights.read_unused(), shard_bytes):
        names.append(f"unused-{len(names) + 1:05}.safetensors")
        write_safetensors(shard, folder / names[-1])
    return names


@dataclass
class LinkedUnusedFiles:
    """Gives them to each checkpoint of a run. The first two get copies, and later ones hard links to those in turn.

    DeepSeek-V3's prediction layer has 27 GB, and never changes.
    """

    _recent: list[tuple[Path, dict[str, str]]] = field(default_factory=list)  # checkpoints, and the files' checksums

    def add_to(self, partial: Path, folder: Path, weights: StoredWeights, shard_bytes: int) -> dict[str, str]:
        """`partial` is going to be renamed to `folder`. Returns each file's checksum, by its name."""
        checksums = self._linked(partial) if len(self._recent) == _COPIES else None
        if checksums is None:
            checksums = {name: _checksum(partial / name) for name in write_unused(weights, partial, shard_bytes)}
        self._recent = [*self._recent, (folder, checksums)][-_COPIES:]
        return checksums

    def _linked(self, partial: Path) -> dict[str, str] | None:
        for earlier, checksums in self._recent:
            with suppress(OSError):  # that checkpoint is deleted, or the file system has no hard links
                for name in checksums:
                    (partial / name).hardlink_to(earlier / name)
                return checksums
            for name in checksums:  # writing to a link would change the earlier checkpoint
                (partial / name).unlink(missing_ok=True)
        return None


def _checksum(file: Path) -> str:
    if isinstance(checksum := checksum_or_error(file), OSError):
        raise checksum
    return checksum
