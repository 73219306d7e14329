from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from rlcore.monitor.metrics import mean_interval, pass_at, share_interval


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_all_choices_of_k(k):
    problems = [[0, 0, 0, 0, 0], [1, 0, 0, 1, 0], [0, 0, 0, 0, 1, 0, 0]]
    assert pass_at(k, problems) == pytest.approx(fmean(fmean(map(max, combinations(own, k))) for own in problems))


def test_with_one_sample_each_it_is_wilsons_interval():
    assert share_interval(81 * [[1]] + 182 * [[0]]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_interval(20 * [[0]]) == pytest.approx((0, 0.1611), abs=1e-4)


def test_copies_of_a_sample_do_not_narrow_an_interval():
    for interval in (share_interval, mean_interval):
        assert interval(5 * [32 * [1]] + 25 * [32 * [0]]) == pytest.approx(interval(5 * [[1]] + 25 * [[0]]))


@pytest.mark.parametrize("interval", [share_interval, mean_interval])
def test_it_covers_the_truth(interval):
    generator = np.random.default_rng(0)
    trials = [(generator.random((60, 8)) < generator.beta(1, 2, (60, 1))).astype(float).tolist() for _ in range(1000)]
    assert 0.93 < fmean(low <= 1 / 3 <= high for low, high in map(interval, trials)) < 0.97
