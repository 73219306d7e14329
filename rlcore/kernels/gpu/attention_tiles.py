"""Which tiles of a forest's attention mask hold anything, as lists of work for the kernels.

The pack is cut into tiles without regard to its branches. A program owns one tile, of queries or of keys, and steps
through its partners: the tiles of the other kind that meet it. Where all queries see all keys, no mask is needed.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.core.forest import Forest, Indices
from rlcore.kernels.forest_plans import once_per_forest
from rlcore.kernels.gpu.sizes import parts

LARGEST_TILE = 128  # tokens; every tile's size divides it
MULTIPROCESSORS = 132  # of an H100; a job should take no longer than each one's share of all jobs
SHORTEST_PART = 16  # partners


class Tiling(NamedTuple):
    own: int  # tokens of the tile that a program owns
    step: int  # of each partner
    warps: int
    stages: int
    registers: int | None = None  # of a thread; by default, the assembler may spill a few to fit more programs


class Work(NamedTuple):
    """int32 tensors. A tile is named by its first row among the queries, or among the keys."""

    jobs: Tensor  # [jobs, 5]: the tile; where its masked partners begin, its unmasked ones, and their end; its part
    partners: Tensor
    splits: Tensor  # [split tiles, 3]: the tile, and the range of its parts. An unsplit tile's part is -1
    parts: int


@once_per_forest
def token_table(forest: Forest, device: torch.device) -> Tensor:
    """[4, tokens] in int32, padded to whole tiles: each token's subtree end and position, and then each query's place
    and position."""
    return on_device(np.stack(_padded(forest)).astype(np.int32), device)


@once_per_forest
def work_by_queries(forest: Forest, tiling: Tiling, window: int | None, device: torch.device) -> Work:
    meets, is_full = _pairs(forest, tiling.own, tiling.step, window)
    return _work(meets, is_full, tiling, np.ones(len(meets), np.int64), device)


@once_per_forest
def work_by_keys(forest: Forest, tiling: Tiling, window: int | None, kv_heads: int, device: torch.device) -> Work:
    """The keys of a shared prompt meet every query of its tree. One program would still be at them long after all
    others have ended, so such a tile is split into parts, which are summed afterwards."""
    meets, is_full = _pairs(forest, tiling.step, tiling.own, window)
    counts = meets.sum(0)
    # Keys that no query of this rank sees still need a job, which writes their gradient of 0.
    pieces = -(-counts.clip(1) // max(SHORTEST_PART, counts.sum() * kv_heads // MULTIPROCESSORS))
    pieces[0] = max(2, pieces[0])  # so that a run's check, whose forest is small, runs this code too
    return _work(meets.T, is_full.T, tiling, pieces, device)


def _padded(forest: Forest) -> tuple[Indices, Indices, Indices, Indices]:
    """No token sees the padding, and the padding sees none."""
    size = len(forest) + -len(forest) % LARGEST_TILE
    of_keys, of_queries = (0, size - len(forest)), (0, size - len(forest.queries))
    return (
        np.pad(forest.subtree_ends, of_keys),
        np.pad(forest.positions, of_keys, "edge"),
        np.pad(forest.queries, of_queries, constant_values=len(forest)),
        np.pad(forest.positions[forest.queries], of_queries, "edge"),
    )


def _pairs(forest: Forest, queries: int, keys: int, window: int | None) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[query tiles, key tiles] twice: whether some query may see some key, and whether all surely see all."""
    table = _padded(forest)
    ends, of_keys = (each.reshape(-1, keys)[: parts(len(forest), keys)] for each in table[:2])
    places, of_queries = (each.reshape(-1, queries)[: parts(len(forest.queries), queries)] for each in table[2:])
    first_query, last_query, first_key = places[:, :1], places[:, -1:], np.arange(0, len(forest), keys)
    meets = (first_key <= last_query.clip(max=forest.queries[-1])) & (first_query < ends.max(1))
    is_full = (first_key + keys <= first_query + 1) & (last_query < ends.min(1))
    if window:
        meets &= of_queries.min(1)[:, None] < of_keys.max(1) + window
        is_full &= of_queries.max(1)[:, None] < of_keys.min(1) + window
    return meets, is_full


def _work(
    meets: NDArray[np.bool_], is_full: NDArray[np.bool_], tiling: Tiling, pieces: Indices, device: torch.device
) -> Work:
    """From [own tiles, partners]. Each tile's partners are divided among its number of `pieces`."""
    is_masked, counts = meets & ~is_full, meets.sum(1)
    partners = np.nonzero(np.hstack([is_masked, is_full]))[1] % meets.shape[1] * tiling.step
    ends, tile = counts.cumsum(), np.repeat(np.arange(len(meets)), pieces)
    number = np.arange(len(tile)) - (pieces.cumsum() - pieces)[tile]  # of each job among its tile's
    first, stop = ((ends - counts)[tile] + counts[tile] * each // pieces[tile] for each in (number, number + 1))
    first_full = np.clip((ends - is_full.sum(1))[tile], first, stop)
    is_part = pieces[tile] > 1
    jobs = np.stack([tile * tiling.own, first, first_full, stop, np.where(is_part, is_part.cumsum() - 1, -1)], axis=1)
    split = np.flatnonzero(pieces > 1)
    part_ends = pieces[split].cumsum()
    splits = np.stack([split * tiling.own, part_ends - pieces[split], part_ends], axis=1)
    longest_first = jobs[np.argsort(first - stop, kind="stable")]  # so that the multiprocessors end together
    tensors = (on_device(each.astype(np.int32), device) for each in (longest_first, partners, splits))
    return Work(next(tensors), next(tensors), next(tensors), int(is_part.sum()))
