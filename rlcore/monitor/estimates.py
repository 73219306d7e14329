"""pass@k and 95% intervals. The unit is the distinct problem: more samples of one are not more problems."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

ByProblem = Sequence[Sequence[float]]  # the samples of each; none is empty
_Z = NormalDist().inv_cdf(0.975)


def pass_at(k: int, passed: ByProblem) -> float:
    """The chance that one of k samples passes, without bias. A problem with fewer samples counts with all it has."""
    return fmean(1 - math.comb(own.count(0), n := min(k, len(own))) / math.comb(len(own), n) for own in passed)


def mean_interval(values: ByProblem) -> tuple[float, float]:
    """By the normal distribution."""
    mean, variance = _mean_and_its_variance(values)
    return mean - _Z * math.sqrt(variance), mean + _Z * math.sqrt(variance)


def share_interval(values: ByProblem) -> tuple[float, float]:
    """Wilson's, which holds near 0 and 1 too, for the number of independent samples that would vary as much."""
    share, variance = _mean_and_its_variance(values)
    if not 0 <= share <= 1:
        return mean_interval(values)
    problems, samples = len(values), sum(map(len, values))
    spread = share * (1 - share)
    size = (
        min(max(spread / variance, problems), samples)
        if variance > 0
        else samples
        if spread and problems > 1
        else problems
    )
    middle, radius = share + _Z**2 / (2 * size), _Z * math.sqrt(spread / size + _Z**2 / (4 * size**2))
    return max(0, (middle - radius) / (1 + _Z**2 / size)), min(1, (middle + radius) / (1 + _Z**2 / size))


def _mean_and_its_variance(values: ByProblem) -> tuple[float, float]:
    problems, samples = len(values), sum(map(len, values))
    mean = sum(map(sum, values)) / samples
    squares = sum((sum(own) - mean * len(own)) ** 2 for own in values)
    return mean, problems / (problems - 1) * squares / samples**2 if problems > 1 else math.nan
