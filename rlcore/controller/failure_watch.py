"""Deciding when the failures of a reward or a workflow are no longer accidents."""

from collections import defaultdict, deque

from rlcore.core.errors import SourceFailed
from rlcore.tasks.scoring.function import Failure

MAX_FAILURES_IN_A_ROW = 64  # so that a reward that always hangs does not cost its deadline for a whole batch
WINDOW = 256


class RewardBroken(SourceFailed):
    """The reward or the workflow fails so often that there is no point in going on."""

    sign = "reward_failures"

    def __init__(self, message: str, failures: int) -> None:
        super().__init__(message)
        self.failures = failures


def described(failure: Failure, where: str) -> str:
    return f"{failure.of} on {where}:\n{failure.reason}"


class FailureWatch:
    """Each set has a record of its own, across steps: one set's successes must not hide another's failures."""

    def __init__(self, max_ratio: float) -> None:
        self._max_ratio = max_ratio
        self._recent: dict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=WINDOW))

    def note(self, name: str, outcome: object, where: str) -> None:
        recent = self._recent[name]
        recent.append(described(outcome, where) if isinstance(outcome, Failure) else None)
        if recent[-1] is None:
            return
        last, failures = list(recent)[-MAX_FAILURES_IN_A_ROW:], list(filter(None, recent))
        if len(last) == MAX_FAILURES_IN_A_ROW and all(last):
            raise RewardBroken(
                f"{MAX_FAILURES_IN_A_ROW} samples of {name} in a row have failed; first {last[0]}", len(failures)
            )
        if len(failures) > self._max_ratio * WINDOW:
            raise RewardBroken(
                f"{len(failures)} of the last {len(recent)} samples of {name} have failed, which is over "
                f"reward.max_failure_ratio={self._max_ratio:g}; first {failures[0]}",
                len(failures),
            )
