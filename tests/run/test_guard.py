from dataclasses import replace

import numpy as np
import pytest

from rlcore.core.errors import RunError
from rlcore.core.support import Support
from rlcore.run.guard import LogprobGuard
from tests.support.workers import random_groups


def check(gaps, **changes):
    (group,) = random_groups([(3, [len(gaps)])])
    sample = replace(group.samples[0], trajectory=replace(group.samples[0].trajectory, **changes))
    trainer = sample.trajectory.logprobs + np.array(gaps, np.float32)
    return LogprobGuard(0.1).check([replace(group, samples=(sample,))], {0: trainer}, version=0)


@pytest.mark.parametrize("tokens", [1, 2, 5, 1000])
def test_one_outlier_cannot_trip_it(tokens):
    assert check([30] + [0] * (tokens - 1)) == pytest.approx((np.exp(30) + tokens - 1) / tokens)


@pytest.mark.parametrize(("tokens", "allowed"), [(2, 1), (35, 10), (1000, 137), (20000, 2169)])
def test_it_trips_when_clearly_more_than_a_tenth_differ(tokens, allowed):
    assert check([-0.2] * allowed + [0.09] * (tokens - allowed)) > 1
    message = rf"For {allowed + 1} of {tokens} tokens.*\n.* place 0 of a reply: -4.000 in the engine, -4.500"
    with pytest.raises(RunError, match=message):
        check([-0.5] + [0.2] * allowed + [0] * (tokens - allowed - 1))


def test_rounding_does_not_trip_it_on_few_tokens():
    """Late in the quick start, in bf16, a step has some 30 distinct tokens, of which up to 5% are past the bound."""
    steps = np.random.default_rng(0).random((1000, 30)) < 0.05
    assert (steps.mean(axis=1) > 0.1).any()
    for outliers in steps:
        assert check(outliers * 0.5) >= 1


def test_for_a_store_it_only_warns(capsys):
    (group,) = random_groups([(3, [50])])
    assert LogprobGuard(0.1, only_warns=True).check([group], {0: np.zeros(50, np.float32)}, 0) > 50
    assert "are not this policy's" in capsys.readouterr().err


def test_masked_tokens_and_other_versions_do_not_count():
    assert check([5, 5, 5, 5, 0], mask=np.array([0, 0, 1, 1, 1], bool), versions=np.array([0, 0, 1, 1, 0])) == 1


def test_tokens_that_top_p_left_no_choice_cannot_hide_a_fault():
    support = Support(np.array([1] * 950 + [2] * 50, np.uint16), np.zeros(50, np.int32))
    with pytest.raises(RunError, match="For 50 of 50 tokens"):
        check([0.0] * 950 + [1.0] * 50, support=support)


def test_one_wrong_replica_of_many_is_named():
    (group,) = random_groups([(3, [200] * 16)])
    samples = tuple(replace(each, trajectory=replace(each.trajectory, replica=each.key)) for each in group.samples)
    trainers = {each.key: each.trajectory.logprobs + (each.key == 7) for each in samples}
    with pytest.raises(RunError, match="engine replica 7 and the trainer disagree"):
        LogprobGuard(0.1).check([replace(group, samples=samples)], trainers, version=0)


def test_an_outlier_that_siblings_share_counts_once():
    (group,) = random_groups([(3, [4])])
    siblings = tuple(replace(group.samples[0], key=key) for key in range(8))
    trainers = dict.fromkeys(range(8), group.samples[0].trajectory.logprobs + np.float32([1, 0, 0, 0]))
    assert LogprobGuard(0.1).check([replace(group, samples=siblings)], trainers, 0) == pytest.approx((np.e + 3) / 4)
