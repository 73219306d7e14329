"""Token sequences as a forest, in which a prefix that several of them share is stored once.

This is the one description of a pack. Its tokens are in depth-first order, so a token's descendants follow it without a
gap. Token `j` is therefore an ancestor of token `i`, or is `i` itself, exactly if `j <= i < subtree_ends[j]`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlcore.core.trajectory import TokenIds

Indices = NDArray[np.int64]


class Segment(NamedTuple):
    """A run of tokens without a branch. It continues the last token of its parent."""

    tokens: range  # its places in the pack; never empty
    parent: int | None  # an earlier segment; None for a root
    position: int  # of its first token, counted from the root
    paths: int  # how many of the sequences contain it; 0 for padding


@dataclass(frozen=True, eq=False)
class Forest:
    ids: TokenIds
    segments: list[Segment]  # they cover the pack once, in its order
    last_segments: list[int]  # for each sequence, the segment at whose end it ends
    _queries: Indices | None = None

    @classmethod
    def of(cls, paths: Sequence[TokenIds]) -> "Forest":
        """No path may be empty. Branches keep the order of the paths, so the pack begins with all of the first."""
        runs, segments, last_segments = [np.empty(0, np.int32)], list[Segment](), [0] * len(paths)
        waiting: list[tuple[int | None, int, list[int]]] = [
            (None, 0, members) for members in _branches(paths, range(len(paths)), 0)
        ]
        while waiting:
            parent, position, members = waiting.pop()
            run = paths[members[0]][position:]
            for other in members[1:]:
                run = run[: shared_length(run, paths[other][position:])]
            start, number = segments[-1].tokens.stop if segments else 0, len(segments)
            runs.append(run)
            segments.append(Segment(range(start, start + len(run)), parent, position, len(members)))
            for member in members:  # a path that goes on is overwritten by its later segments
                last_segments[member] = number
            position += len(run)
            waiting += [(number, position, each) for each in _branches(paths, members, position)]
        return cls(np.concatenate(runs), segments, last_segments)

    @classmethod
    def apart(cls, paths: Sequence[TokenIds]) -> "Forest":
        """Each path is a tree of its own, whatever it has in common with the others."""
        ends = pairwise(accumulate(map(len, paths), initial=0))
        segments = [Segment(range(start, stop), None, 0, 1) for start, stop in ends]
        return cls(np.concatenate([np.empty(0, np.int32), *paths]), segments, list(range(len(paths))))

    def __len__(self) -> int:
        return len(self.ids)

    def padded(self, count: int) -> "Forest":
        """With `count` more tokens, as a tree of their own that belongs to no sequence."""
        if not count:
            return self
        padding = Segment(range(len(self), len(self) + count), None, 0, 0)
        return Forest(np.pad(self.ids, (0, count)), [*self.segments, padding], self.last_segments)

    def with_queries(self, places: Indices) -> "Forest":
        """For attention that has the keys of all tokens, but the queries only of those at these rising places."""
        return replace(self, _queries=places)

    @cached_property
    def queries(self) -> Indices:
        """The places of the tokens that attend: all, unless context parallelism has given some to other ranks."""
        return np.arange(len(self)) if self._queries is None else self._queries

    def path_to(self, segment: int | None) -> Indices:
        """The places of the tokens from the root to the end of that segment."""
        runs = [np.empty(0, np.int64)]
        while segment is not None:
            tokens, segment = self.segments[segment][:2]
            runs.append(np.arange(tokens.start, tokens.stop))
        return np.concatenate(runs[::-1])

    @cached_property
    def positions(self) -> Indices:
        return np.arange(len(self)) + self._by_token([each.position - each.tokens.start for each in self.segments])

    @cached_property
    def subtree_ends(self) -> Indices:
        """For each token, the place after its last descendant."""
        ends = [segment.tokens.stop for segment in self.segments]
        for number, segment in reversed(list(enumerate(self.segments))):
            if segment.parent is not None:
                ends[segment.parent] = max(ends[segment.parent], ends[number])
        return self._by_token(ends)

    @property
    def path_counts(self) -> Indices:
        """For each token, how many sequences contain it."""
        return self._by_token([segment.paths for segment in self.segments])

    @property
    def attended(self) -> int:
        """The pairs of a token and one that it sees, counting half of the diagonal."""
        return sum(len(each.tokens) * (2 * each.position + len(each.tokens)) for each in self.segments) // 2

    def _by_token(self, by_segment: list[int]) -> Indices:
        return np.repeat(np.array(by_segment, np.int64), [len(segment.tokens) for segment in self.segments])


def shared_length(first: TokenIds, second: TokenIds) -> int:
    """Of their common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _branches(paths: Sequence[TokenIds], members: Sequence[int], position: int) -> list[list[int]]:
    """The members that reach `position`, grouped by their token there. The first group is last, as a stack needs it."""
    by_token: dict[int, list[int]] = defaultdict(list)
    for member in members:
        if position < len(paths[member]):
            by_token[int(paths[member][position])].append(member)
    return list(by_token.values())[::-1]
