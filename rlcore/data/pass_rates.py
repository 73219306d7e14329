"""The pass-rate curriculum: a task that is always solved, or never, teaches nothing, and so is mostly passed over."""

import base64
import zlib
from collections.abc import Sequence

import numpy as np


class PassRates:
    def __init__(self, rows: int, window: int, revisit: float) -> None:
        self._window, self._revisit = window, revisit
        self._outcomes = np.ones(rows, "<u4")  # for each row: a leading 1, then a bit for each recent sample

    def note(self, row: int, passed: Sequence[bool]) -> None:
        """A group always counts whole, or one larger than the window could look constant when it is not."""
        if len(passed) > self._window:
            passed = [max(passed), *[min(passed)] * (self._window - 1)]
        recent = (self._recent(row) + "".join(str(int(each)) for each in passed))[-self._window :]
        self._outcomes[row] = int(f"1{recent}", 2)

    def passes_over(self, row: int, seed: list[int]) -> bool:
        recent = self._recent(row)
        is_settled = len(recent) > 1 and len(set(recent)) == 1
        return is_settled and np.random.default_rng(seed).random() >= self._revisit

    def state(self) -> str:
        return base64.b64encode(zlib.compress(self._outcomes.tobytes(), level=1)).decode()

    def restore(self, state: str) -> None:
        saved = np.frombuffer(zlib.decompress(base64.b64decode(state)), "<u4")
        if len(saved) == len(self._outcomes):  # else the user has changed the data
            self._outcomes = saved.copy()

    def _recent(self, row: int) -> str:
        return f"{self._outcomes[row]:b}"[1:]
