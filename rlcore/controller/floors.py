"""The floor: the score of a sample whose reward or workflow has failed, so that failing never pays."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rlcore.core.trajectory import Score


@dataclass
class Floors:
    """For each set, by its key in the recipe: the lower of 0 and the lowest reward so far, and so for each part.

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
        return Score(score.reward, score.parts | {"accuracy": float(score.passes(pass_score))})

    def state(self) -> dict[str, Any]:
        # An asynchronous run's rollouts go on meanwhile, in another thread.
        return {name: {"reward": floor.reward, "parts": floor.parts} for name, floor in self._floors.copy().items()}

    def restore(self, state: dict[str, Any]) -> None:
        self._floors = {name: Score(floor["reward"], floor["parts"]) for name, floor in state.items()}
