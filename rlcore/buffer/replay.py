"""Priority replay: a batch is the groups of the highest priority, and a used one returns after a cooldown."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from rlcore.core.trajectory import Group


@dataclass(frozen=True, eq=False)
class Held:
    group: Group
    uses: int = 0
    free_at: int = 0  # the version from which it may be used again


@dataclass
class ReplayQueue:
    """All counts are in steps, so the order never depends on the machine's speed."""

    priority: Callable[[Held, int], float]  # at a version
    capacity: int
    cooldown: int | None  # the steps that a used group sits out; None never reuses one
    max_staleness: int | None  # the age limit of a group's first use
    max_age: int | None  # and of its later ones
    held: list[Held] = field(default_factory=list)  # in the order of arrival
    dropped: Counter[str] = field(default_factory=Counter)  # by cause: groups that left without any use

    def empty_copy(self) -> "ReplayQueue":
        return replace(self, held=[], dropped=Counter())

    def available(self, version: int) -> int:
        return len(self._usable(version))

    def add(self, groups: Iterable[Group]) -> None:
        self.held += map(Held, groups)

    def take(self, count: int, version: int) -> list[Held]:
        """Eviction comes last, so that groups in their cooldown cannot crowd out those that the batch needs."""
        self._remove([each for each in self.held if self._expires(each, max(version, each.free_at))], "expired")
        batch = self._ranked(self._usable(version), version)[:count]
        if self.cooldown is None:
            self._remove(batch)
        else:
            again = {each: replace(each, uses=each.uses + 1, free_at=version + 1 + self.cooldown) for each in batch}
            self.held = [again.get(each, each) for each in self.held]
            self._remove([each for each in again.values() if self._expires(each, each.free_at)])
        if len(self.held) > self.capacity:
            self._remove(self._ranked(self.held, version)[self.capacity :], "evicted")
        return batch

    def _usable(self, version: int) -> list[Held]:
        return [each for each in self.held if each.free_at <= version and not self._expires(each, version)]

    def _expires(self, held: Held, version: int) -> bool:
        limit = self.max_age if held.uses else self.max_staleness
        return limit is not None and version - held.group.version > limit

    def _ranked(self, entries: list[Held], version: int) -> list[Held]:
        """Of equals, the oldest first, and then the one that came first."""
        return sorted(entries, key=lambda each: (-self.priority(each, version), each.group.version))

    def _remove(self, entries: list[Held], cause: str | None = None) -> None:
        gone = set(entries)
        self.held = [each for each in self.held if each not in gone]
        if cause:
            self.dropped[cause] += sum(not each.uses for each in entries)
