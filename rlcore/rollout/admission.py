"""The FIFO queue of an asynchronous run: which groups may start, and which make the next batch.

A group that starts at version v must be trained on by v + staleness. Groups start only while the coming steps have
room for them all, and a batch leaves behind only what those steps can still take in time. So none ever expires.
"""

import math
from dataclasses import dataclass, field

from rlcore.core.trajectory import Group


@dataclass
class GroupQueue:
    staleness: int
    per_step: int  # no step takes fewer
    capacity: int | None = None  # of running and finished groups together
    _version: int = 0
    _wanted: int = 0  # by the step that waits
    _steps_ahead: int = 0  # after that one, for which groups may start now
    _began: dict[int, int] = field(default_factory=dict)  # the version, by draw, of running and finished groups
    _finished: dict[int, Group] = field(default_factory=dict)

    def begin_step(self, version: int, count: int, steps_after: int) -> None:
        self._version, self._wanted, self._steps_ahead = version, count, min(self.staleness, steps_after)

    @property
    def room(self) -> int:
        """The groups that may start now."""
        limit = min(self._wanted + self._steps_ahead * self.per_step, self.capacity or math.inf)
        return max(0, int(limit) - len(self._began))

    @property
    def running(self) -> int:
        return len(self._began) - len(self._finished)

    @property
    def finished(self) -> list[Group]:
        """Oldest first."""
        return [self._finished[draw] for draw in self._by_age() if draw in self._finished]

    def start(self, draw: int) -> None:
        self._began[draw] = self._version

    def finish(self, group: Group) -> None:
        self._finished[group.draw] = group

    def drop(self, draw: int) -> None:
        """A group that has failed or is filtered frees its place."""
        del self._began[draw]

    def adopt(self, group: Group) -> bool:
        """Take a checkpoint's groups, oldest first. One may no longer fit, if the settings have changed."""
        steps_left = group.version + self.staleness - self._version
        if fits := self.room > 0 and steps_left >= 0 and len(self._began) < self._wanted + steps_left * self.per_step:
            self._began[group.draw], self._finished[group.draw] = group.version, group
        return fits

    def take(self, *, short: bool = False) -> list[Group] | None:
        """The oldest finished groups, or None while the step must wait. `short` says that no more will start."""
        if len(self._finished) < self._wanted and (self.running or not short):
            return None
        batch = self.finished[: self._wanted]
        taken = {group.draw for group in batch}
        for place, draw in enumerate(draw for draw in self._by_age() if draw not in taken):
            if self._version + 1 + place // self.per_step > self._began[draw] + self.staleness:
                return None
        for draw in taken:
            del self._began[draw], self._finished[draw]
        self._wanted = 0
        return batch

    def _by_age(self) -> list[int]:
        return sorted(self._began, key=lambda draw: (self._began[draw], draw))
