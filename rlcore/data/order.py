"""The order in which a run draws rows: shuffling, curricula and the mix of several sets. Checkpoints store it."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class PassRates:
    """The pass-rate curriculum: a task that is always solved, or never, teaches nothing, so it is mostly skipped."""

    def __init__(self, rows: int, window: int, revisit: float) -> None:
        self._window, self._revisit = window, revisit
        self._outcomes = np.ones(rows, "<u4")  # for each row: a leading 1, then a bit for each recent sample

    def note(self, row: int, passed: Sequence[bool]) -> None:
        """Records a group's outcomes. One larger than the window is shortened so that a mixed group stays mixed."""
        if len(passed) > self._window:
            passed = [max(passed), *[min(passed)] * (self._window - 1)]
        recent = (self._recent(row) + "".join(str(int(each)) for each in passed))[-self._window :]
        self._outcomes[row] = int(f"1{recent}", 2)

    def passes_over(self, row: int, seed: list[int]) -> bool:
        """Whether to skip the row this time. One that has only passed or only failed is taken with chance `revisit`."""
        recent = self._recent(row)
        is_constant = len(recent) > 1 and len(set(recent)) == 1
        return is_constant and np.random.default_rng(seed).random() >= self._revisit

    def state(self) -> str:
        return base64.b64encode(zlib.compress(self._outcomes.tobytes(), level=1)).decode()

    def restore(self, state: str) -> None:
        saved = np.frombuffer(zlib.decompress(base64.b64decode(state)), "<u4")
        if len(saved) == len(self._outcomes):  # otherwise the user has changed the data
            self._outcomes = saved.copy()

    def _recent(self, row: int) -> str:
        return f"{self._outcomes[row]:b}"[1:]


@dataclass
class Order:
    """One set's rows, epoch after epoch. Its order is a function of `place`, so the data position is one integer."""

    size: int
    seed: int
    shuffle: bool = True
    difficulties: Sequence[float] = ()  # if given, each epoch goes from the lowest to the highest
    pass_rates: PassRates | None = None
    number: int = 0  # the set's index among the run's, so that each is shuffled differently
    place: int = 0  # how many rows have been drawn or skipped, over all epochs
    _epoch: tuple[int, Any] = field(default=(-1, None), init=False)

    def next_row(self) -> int:
        while True:
            row, place = self.row_at(self.place), self.place
            self.place += 1
            if not (self.pass_rates and self.pass_rates.passes_over(row, [self.seed, place, self.number, 1])):
                return row

    def row_at(self, place: int) -> int:
        epoch, offset = divmod(place, self.size)
        if self._epoch[0] != epoch:
            generator = np.random.default_rng([self.seed, epoch, self.number])
            rows = generator.permutation(self.size) if self.shuffle else np.arange(self.size)
            if len(self.difficulties):
                rows = rows[np.argsort(np.asarray(self.difficulties)[rows], kind="stable")]
            self._epoch = epoch, rows
        return int(self._epoch[1][offset])


class Draw(NamedTuple):
    """One use of one row."""

    number: int  # counts from the start of the run
    set: str
    row: int


class Mix:
    """Sets take turns by weight, so that any run of consecutive draws has close to each set's share."""

    def __init__(self, orders: dict[str, Order], weights: dict[str, float]) -> None:
        self.orders, self._drawn = orders, 0
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._credits = dict.fromkeys(orders, 0.0)

    def draw(self, count: int) -> list[Draw]:
        draws = []
        for number in range(self._drawn, self._drawn + count):
            self._credits = {name: credit + self._shares[name] for name, credit in self._credits.items()}
            name = max(self._credits, key=self._credits.__getitem__)
            self._credits[name] -= 1
            draws.append(Draw(number, name, self.orders[name].next_row()))
        self._drawn += count
        return draws

    def state(self) -> dict[str, Any]:
        if len(self.orders) == 1 and all(
            own.place == self._drawn and not own.pass_rates for own in self.orders.values()
        ):
            return {"drawn": self._drawn}
        sets = {
            name: {
                "place": own.place,
                "credit": self._credits[name],
                "outcomes": own.pass_rates and own.pass_rates.state(),
            }
            for name, own in self.orders.items()
        }
        return {"drawn": self._drawn, "sets": sets}

    def restore(self, state: dict[str, Any]) -> None:
        """A set that was added since the checkpoint begins at its first row."""
        self._drawn = state["drawn"]
        saved = state.get("sets") or {name: {"place": self._drawn} for name in self.orders if len(self.orders) == 1}
        for name, order in self.orders.items():
            own = saved.get(name, {})
            order.place, self._credits[name] = own.get("place", 0), own.get("credit", 0.0)
            if order.pass_rates and own.get("outcomes"):
                order.pass_rates.restore(own["outcomes"])
