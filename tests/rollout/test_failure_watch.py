import pytest

from rlcore.core.trajectory import Score
from rlcore.rewards.results import Failure
from rlcore.rollout.failures import FailureWatch, Floors, Outcome, RewardBroken


def outcomes(pattern, times=1):
    return [Outcome(name, "line 1", kind and Failure("down", kind=kind)) for name, kind in pattern * times]


def note(pattern, times):
    watch = FailureWatch(0.5, 4096)
    for outcome in outcomes(pattern, times):
        watch.note(outcome)


def test_an_outage_of_one_set_does_not_wait_for_the_batch_although_another_is_scored():
    note([("judged", "unavailable"), ("sums", None)], 63)
    with pytest.raises(RewardBroken, match="64 samples of judged in a row have failed; first the reward on line 1"):
        note([("judged", "unavailable"), ("sums", None)], 64)


def test_timeouts_persist_although_a_few_succeed():
    note([("a", "timeout"), ("a", None)], 1000)
    with pytest.raises(RewardBroken, match=r"129 of the last 193 .* reward\.max_failure_ratio=0\.5"):
        note([("a", "timeout"), ("a", "timeout"), ("a", None)], 65)


def test_the_ratio_holds_for_a_small_set_and_limits_do_not_count():
    FailureWatch(0.5, 4).judge(outcomes([("a", "error"), ("a", "limit")], 2))
    with pytest.raises(RewardBroken, match="3 of the last 4 samples of a"):
        FailureWatch(0.5, 4).judge(outcomes([("a", None), *[("a", "error")] * 3]))


def test_each_set_has_its_own_floor_which_is_never_above_0():
    floors = Floors()
    floors.note("a", [Score(3, {"accuracy": 1}), Score(-2, {"accuracy": 1}), Score(-1)])
    floors.note("b", [Score(3)])
    assert (floors.of("a"), floors.of("b"), floors.of("new").reward) == (Score(-2, {"accuracy": 0}), Score(0), 0)
