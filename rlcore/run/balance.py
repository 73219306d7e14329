"""Splitting a mini-batch into DP shares of equal cost, and each share into micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rlcore.core.batch import Counts, MicroBatch, Share, TrainGroup, TrainSample
from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture


@dataclass(frozen=True)
class Balancer:
    model: Architecture
    layout: Layout
    max_tokens: int  # per micro-batch
    enough_tokens: float = math.inf  # beyond these, a micro-batch gains nothing from further groups

    @property
    def _fill(self) -> float:
        return min(self.max_tokens, self.enough_tokens)

    def shares(self, groups: Sequence[TrainGroup]) -> list[Share]:
        """One per DP rank. Every sample lands in exactly one."""
        pieces = [piece for group in groups for piece in _within_budget(group, self.max_tokens)]
        by_rank, totals = self._spread(pieces), Counts.of(groups)
        counts = [self._microbatch_count(own) for own in by_rank]
        if not self.layout.experts_span_dp:
            return [Share(self._microbatches(own, count), totals) for own, count in zip(by_rank, counts, strict=True)]
        # The ranks meet at every expert layer, so they need the same number of micro-batches.
        shares = [self._microbatches(own, max(counts)) for own in by_rank]
        return [Share(own + [[]] * (max(map(len, shares)) - len(own)), totals) for own in shares]

    def cost(self, group: TrainGroup) -> int:
        prompt = len(group.prompt_ids)
        attended = prompt * prompt // 2 + sum(length * (prompt + length // 2) for length in group.input_lengths)
        return self.model.forward_flops(group.tokens, attended, group.scored_tokens)

    def _spread(self, pieces: list[TrainGroup]) -> list[list[TrainGroup]]:
        """Costliest first, each to the least loaded rank. One that would overload it is halved, if that pays."""
        fair = sum(map(self.cost, pieces)) / self.layout.dp
        ranks: list[list[TrainGroup]] = [[] for _ in range(self.layout.dp)]
        loads = [0] * self.layout.dp
        pieces = sorted(pieces, key=self.cost)
        while pieces:
            piece, rank = pieces.pop(), loads.index(min(loads))
            if len(piece.samples) > 1 and not piece.inseparable and loads[rank] + self.cost(piece) > 1.1 * fair:
                halves = [replace(piece, samples=piece.samples[start::2]) for start in (0, 1)]
                if max(map(self.cost, halves)) < 0.8 * self.cost(piece):  # each half repeats the prompt
                    fair += (sum(map(self.cost, halves)) - self.cost(piece)) / self.layout.dp
                    pieces = sorted(pieces + halves, key=self.cost)
                    continue
            ranks[rank].append(piece)
            loads[rank] += self.cost(piece)
        return ranks

    def _microbatch_count(self, pieces: list[TrainGroup]) -> int:
        """As few as the budget allows; but a pipeline needs several to keep its stages busy."""
        at_least = 1 if self.layout.pp == 1 else 2 * self.layout.pp
        count = max(at_least, math.ceil(sum(piece.tokens for piece in pieces) / self._fill))
        return count + -count % self.layout.pp if self.layout.vpp > 1 else count

    def _microbatches(self, pieces: list[TrainGroup], count: int) -> list[MicroBatch]:
        """Of even size. There are fewer if the pieces run out, and more if they do not fit."""
        batches: list[MicroBatch] = [[] for _ in range(count)]
        sizes = [0] * count
        for piece in sorted(pieces, key=lambda piece: -piece.tokens):
            index = sizes.index(min(sizes))
            if sizes[index] and sizes[index] + piece.tokens > self._fill:
                index = len(batches)
                batches.append([])
                sizes.append(0)
            batches[index].append(piece)
            sizes[index] += piece.tokens
        return [batch for batch in batches if batch]


def _within_budget(group: TrainGroup, max_tokens: int) -> Iterator[TrainGroup]:
    """A group over the budget is cut into parts that repeat its prompt. A sample, or a pair, stands alone."""
    part: list[TrainSample] = []
    tokens = len(group.prompt_ids)
    for sample, length in zip(group.samples, group.input_lengths, strict=True):
        if part and tokens + length > max_tokens and not group.inseparable:
            yield replace(group, samples=tuple(part))
            part, tokens = [], len(group.prompt_ids)
        part.append(sample)
        tokens += length
    yield replace(group, samples=tuple(part))
