"""Samples whose reward or workflow has failed: what they are worth, and when there are too many to go on."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rlcore.core.errors import SourceFailed
from rlcore.core.trajectory import Group, Score
from rlcore.monitor.console import advise, warn
from rlcore.rewards.results import Failure

MAX_FAILURES_IN_A_ROW = 64
WINDOW = 256


class RewardBroken(SourceFailed):
    """The reward or the workflow fails so often that there is no point in going on."""

    sign = "reward_failures"

    def __init__(self, message: str, failures: int) -> None:
        super().__init__(message)
        self.failures = failures


class Outcome(NamedTuple):
    set: str  # its key in the recipe
    where: str  # the sample's row
    failure: Failure | None
    is_scored: bool = True  # its set needs rewards


class FailureWatch:
    """Each set has a record of its own, across steps: one set's successes must not hide another's failures.

    A sample that has only hit a limit is no failure here.
    """

    def __init__(self, max_ratio: float, batch: int) -> None:
        """`batch` is the number of samples in a step, or in an evaluation."""
        self._max_ratio, self._batch = max_ratio, batch
        self._as_they_end: dict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._by_set: dict[str, deque[str | None]] = defaultdict(lambda: deque(maxlen=max(WINDOW, batch)))
        self._last_batch: deque[str | None] = deque(maxlen=batch)

    def note(self, outcome: Outcome) -> None:
        """Call it as each sample ends. A judge that hangs or is down must not cost its waits for a whole batch.

        Other failures wait for `judge`, because they come in runs: the replies that were cut off, say, all end last.
        """
        recent = self._as_they_end[outcome.set]
        recent.append(_description(outcome, kinds=("timeout", "unavailable")))
        if recent[-1] is None:
            return
        last = list(recent)[-MAX_FAILURES_IN_A_ROW:]
        if len(last) == MAX_FAILURES_IN_A_ROW and all(last):
            raise RewardBroken(f"{len(last)} samples of {outcome.set} in a row have failed; first {last[0]}", len(last))
        self._check_ratio(outcome.set, recent, WINDOW)

    def judge(self, outcomes: Iterable[Outcome]) -> None:
        """Call it with whole groups. A set is judged once it has had a batch's worth of samples, or `WINDOW`."""
        for outcome in outcomes:
            self._last_batch.append(_description(outcome, kinds=("error", "timeout", "unavailable")))
            self._by_set[outcome.set].append(self._last_batch[-1])
        if len(self._last_batch) == self._batch and all(self._last_batch):
            raise RewardBroken(f"all {self._batch} sample(s) have failed; first {self._last_batch[0]}", self._batch)
        for name, recent in self._by_set.items():
            if len(recent) >= min(WINDOW, self._batch):
                self._check_ratio(name, recent, len(recent))

    def _check_ratio(self, name: str, recent: deque[str | None], count: int) -> None:
        failures = list(filter(None, recent))
        if len(failures) > self._max_ratio * count:
            raise RewardBroken(
                f"{len(failures)} of the last {len(recent)} samples of {name} have failed, which is over "
                f"reward.max_failure_ratio={self._max_ratio:g}; first {failures[0]}",
                len(failures),
            )


def _description(outcome: Outcome, kinds: tuple[str, ...]) -> str | None:
    failure = outcome.failure
    return failure.described(outcome.where) if failure and failure.kind in kinds else None


@dataclass
class Floors:
    """A failed sample gets its set's floor, so that failing never pays.

    The floor is the lower of 0 and the set's lowest reward so far, and likewise for each part of the reward.

    A batch is noted whole before any of its samples gets the floor. So the floor does not depend on the order in which
    the samples ended, and no sample of the batch is worth less.
    """

    _floors: dict[str, Score] = field(default_factory=dict)

    def note(self, name: str, scores: Iterable[Score]) -> None:
        for score in scores:
            floor = self._floors.get(name, Score(0.0))
            lowest = {part: min(floor.parts.get(part, 0.0), value) for part, value in score.parts.items()}
            self._floors[name] = Score(min(floor.reward, score.reward), floor.parts | lowest)

    def of(self, name: str) -> Score:
        """Before a set has any score, its parts are unknown, but a sample without one is surely not accurate."""
        return self._floors.get(name, Score(0.0, {"accuracy": 0.0}))

    def with_accuracy(self, name: str, score: Score, pass_score: float) -> Score:
        """Many rewards return a dict with `accuracy` as a rule, but a bare 0 for a reply without an answer.

        Such a sample must stay in the accuracy's denominator, so its reward decides whether it is right.
        """
        if "accuracy" in score.parts or "accuracy" not in self.of(name).parts or score.lacks_a_part:
            return score
        return replace(score, parts=score.parts | {"accuracy": float(score.passes(pass_score))})

    def state(self) -> dict[str, Any]:
        # An asynchronous run's rollouts go on meanwhile, in another thread.
        return {name: {"reward": floor.reward, "parts": floor.parts} for name, floor in self._floors.copy().items()}

    def restore(self, state: dict[str, Any]) -> None:
        self._floors = {name: Score(floor["reward"], floor["parts"]) for name, floor in state.items()}


_CONSEQUENCES = {
    "error": "have failed, and {outcome}",
    "timeout": "have run out of time, and {outcome}",
    "limit": "have hit a limit without a score, and {outcome}",
    "unavailable": "have failed because a service was unavailable, and are left out",
}


def warn_of_failures(failed: Sequence[Outcome], groups: Sequence[Group]) -> None:
    samples = max(len(failed), sum(len(group.samples) for group in groups))
    for kind, consequence in _CONSEQUENCES.items():
        if own := [each for each in failed if each.failure and each.failure.kind == kind]:
            outcome = "count as wrong" if own[0].is_scored else "are trained on as far as they got"
            first = _description(own[0], kinds=(kind,))
            tell = advise if kind == "limit" else warn
            tell(f"{len(own)} of {samples} samples {consequence.format(outcome=outcome)}; first {first}")
