"""Splitting a mini-batch into DP shares of equal cost, and each share into micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rlcore.core.batch import Counts, MicroBatch, Share, TrainGroup, TrainSample, forest_of
from rlcore.core.forest import Indices, shared_length
from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.planning.saturation import pipeline_budget


@dataclass(frozen=True)
class Balancer:
    model: Architecture
    layout: Layout
    max_tokens: int  # per micro-batch
    enough_tokens: float = math.inf  # beyond these and a shared prefix, a micro-batch gains nothing from more groups

    def shares(self, groups: Sequence[TrainGroup]) -> list[Share]:
        """One per DP rank. Every sample lands in exactly one."""
        tokens, prompt = sum(map(self._tokens, groups)), max((len(each.prompt_ids) for each in groups), default=0)
        return replace(self, max_tokens=pipeline_budget(self.max_tokens, self.layout, tokens, prompt))._shares(groups)

    def _shares(self, groups: Sequence[TrainGroup]) -> list[Share]:
        budget = self.max_tokens if self.model.shares_prefixes else -1  # without sharing, each sample is a piece
        pieces = [piece for group in groups for piece in _within_budget(group, budget)]
        by_rank, totals = self._spread(pieces), Counts.of(groups)
        shares = [self._microbatches(own, 1 if self.layout.pp == 1 else 2 * self.layout.pp) for own in by_rank]
        if self.layout.experts_span_dp or self.layout.shard_parameters:  # the ranks meet in every micro-batch
            shares = [self._microbatches(own, max(map(len, shares))) for own in by_rank]
            shares = [own + [[]] * (max(map(len, shares)) - len(own)) for own in shares]
        return [Share(own, totals) for own in shares]

    def flops(self, batch: MicroBatch) -> int:
        """Of its forward pass, in which all that its samples share is computed once."""
        forest, scored = forest_of(batch, self.model.shares_prefixes), sum(group.scored_tokens for group in batch)
        return self.model.forward_flops(len(forest), forest.attended, scored)

    def cost(self, group: TrainGroup) -> int:
        """The FLOPs of the group by itself, if its samples share only their prompt."""
        prompt = len(group.prompt_ids)
        attended = prompt * prompt // 2 + sum(length * (prompt + length // 2) for length in group.input_lengths)
        return self.model.forward_flops(self._tokens(group), attended, group.scored_tokens)

    def _tokens(self, group: TrainGroup) -> int:
        repeats = 0 if self.model.shares_prefixes else len(group.samples) - 1
        return group.tokens + repeats * len(group.prompt_ids)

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

    def _microbatches(self, pieces: list[TrainGroup], at_least: int) -> list[MicroBatch]:
        """As few as the budget allows, and of even size. A pipeline needs `at_least` several to keep its stages busy.

        There are fewer if the pieces run out.
        """
        pieces = sorted(pieces, key=lambda piece: piece.prompt_ids.tobytes())  # like prompts become neighbours
        overlaps = np.array([shared_length(a.prompt_ids, b.prompt_ids) for a, b in pairwise(pieces)], np.int64)
        overlaps *= self.model.shares_prefixes
        common = min(overlaps.tolist(), default=0)  # every micro-batch repeats these tokens
        tokens = sum(map(self._tokens, pieces)) - int(overlaps.sum()) - common
        room = max(1, min(self.max_tokens - common, self.enough_tokens))
        count = max(at_least, min(len(pieces), math.ceil(tokens / room)))
        if self.layout.vpp > 1:
            count += -count % self.layout.pp
        return self._dealt(pieces, overlaps, count)

    def _dealt(self, pieces: list[TrainGroup], overlaps: Indices, count: int) -> list[MicroBatch]:
        """Largest first, each to the micro-batch that is then smallest, or to a new one if it fits into none.

        The pieces are sorted by their prompts, and `overlaps` has the tokens that each shares with the next.
        """
        batches: list[MicroBatch] = [[] for _ in range(count + len(pieces))]
        sizes, homes = np.zeros(len(batches), np.int64), np.full(len(pieces), -1)
        tokens = [self._tokens(piece) for piece in pieces]
        for number in sorted(range(len(pieces)), key=lambda number: -tokens[number]):
            savings = np.zeros(count + 1, np.int64)  # the last is for the pieces without a home
            np.maximum.at(savings, homes[:number][::-1], np.minimum.accumulate(overlaps[:number][::-1]))
            np.maximum.at(savings, homes[number + 1 :], np.minimum.accumulate(overlaps[number:]))
            grown = sizes[:count] + tokens[number] - savings[:count]
            home = int(grown.argmin())
            if sizes[home] and grown[home] > min(self.max_tokens, self.enough_tokens + savings[home]):
                home, count = count, count + 1
            sizes[home] = grown[home] if sizes[home] else tokens[number]
            homes[number] = home
            batches[home].append(pieces[number])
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
