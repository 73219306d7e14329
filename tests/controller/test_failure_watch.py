import pytest

from rlcore.controller.failure_watch import FailureWatch, RewardBroken
from rlcore.core.trajectory import Score
from rlcore.tasks.scoring.function import Failure


def watch(pattern, times):
    own = FailureWatch(0.5)
    for name, has_failed in pattern * times:
        own.note(name, Failure("down") if has_failed else Score(1), "line 1")


def test_failures_persist_in_one_set_although_another_is_scored():
    watch([("judged", True), ("sums", False)], 63)
    with pytest.raises(
        RewardBroken, match="64 samples of judged in a row have failed; first the reward on line 1:\ndown"
    ):
        watch([("judged", True), ("sums", False)], 64)


def test_failures_persist_although_a_few_succeed():
    watch([("a", True), ("a", False)], 1000)
    with pytest.raises(RewardBroken, match=r"129 of the last 193 .* reward\.max_failure_ratio=0\.5"):
        watch([("a", True), ("a", True), ("a", False)], 65)
