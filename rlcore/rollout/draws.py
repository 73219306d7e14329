"""The prompts that a run's rollouts get, each exactly once however often the run is resumed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rlcore.core.trajectory import Group
from rlcore.data.order import Draw, Mix
from rlcore.rollout.episodes import Assignment
from rlcore.rollout.task_set import TaskSet


@dataclass
class Draws:
    """A draw is open until its group is handed to a step. Each sample's random stream follows from its number."""

    mix: Mix
    sets: dict[str, TaskSet]
    pass_score: float
    _open: dict[int, Draw] = field(default_factory=dict)
    _owed: list[int] = field(default_factory=list)  # open when the checkpoint was saved, and not begun anew yet

    def assign(self, count: int) -> list[Assignment]:
        again, self._owed = self._owed[:count], self._owed[count:]
        draws = [self._open[number] for number in again] + self.mix.draw(count - len(again))
        self._open |= {draw.number: draw for draw in draws}
        return [Assignment(number, self.sets[name], self.sets[name].rows.items[row]) for number, name, row in draws]

    def is_owed(self, number: int) -> bool:
        return number in self._owed

    def mark_begun(self, number: int) -> None:
        self._owed.remove(number)

    def close(self, groups: Iterable[Group]) -> None:
        for group in groups:
            draw = self._open.pop(group.draw)
            if rates := self.mix.orders[draw.set].pass_rates:
                rates.note(draw.row, [each.passes(self.pass_score) for each in group.samples if each.score])

    def state(self) -> dict[str, Any]:
        return self.mix.state() | ({"open": sorted(self._open.values())} if self._open else {})

    def restore(self, state: dict[str, Any]) -> None:
        """A run that has trained from a store has drawn nothing, and rows may be gone if the user changed the data."""
        self.mix.restore({"drawn": 0} | state)
        draws = (Draw(*each) for each in state.get("open", []))
        self._open = {d.number: d for d in draws if d.set in self.sets and d.row < len(self.sets[d.set].rows)}
        self._owed = list(self._open)
