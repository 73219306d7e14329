"""How long replies are taken to be, for estimates of time: log-normal, and cut off at the limit."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

USUAL_MEAN = 0.4  # of the limit. About one reply in twelve then reaches it
_SIGMA = 0.8  # one reply in ten is nearly three times as long as the median
_SPANS = 48


class Span(NamedTuple):
    """Some positions in a reply."""

    middle: float
    tokens: float
    running: float  # the share of the replies that get this far


@dataclass(frozen=True)
class ReplyLengths:
    limit: int
    mean: float

    @cached_property
    def spans(self) -> list[Span]:
        """From a reply's start to the limit."""
        return self._spans(self._logarithms)

    @cached_property
    def mean_position(self) -> float:
        """Over the tokens of all replies, so that long replies weigh more."""
        return sum(span.middle * span.tokens * span.running for span in self.spans) / self.mean

    def longest_of(self, replies: float) -> float:
        return min(self.limit, math.exp(self._logarithms.inv_cdf(1 - 1 / (1 + replies))))

    @cached_property
    def _logarithms(self) -> NormalDist:
        def of(thousandths: int) -> NormalDist:
            return NormalDist(thousandths / 1000, _SIGMA)

        def mean_at(thousandths: int) -> float:
            return sum(span.tokens * span.running for span in self._spans(of(thousandths)))

        return of(bisect_left(range(30_000), self.mean, key=mean_at))

    def _spans(self, logarithms: NormalDist) -> list[Span]:
        ends = pairwise(self.limit * (number / _SPANS) ** 2 for number in range(_SPANS + 1))
        return [Span((a + b) / 2, b - a, 1 - logarithms.cdf(math.log((a + b) / 2))) for a, b in ends]
