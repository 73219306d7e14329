"""Priority replay: a batch is the groups of the highest priority, and a used one returns after a cooldown.

A priority is a plain function, which gets those of `INPUTS` that it names.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np

from rlcore.algorithms.formula import Formula
from rlcore.config.schema.experience import BufferConfig
from rlcore.config.schema.tasks import NO_REWARDS
from rlcore.core.errors import RunError, SourceFailed, UserError
from rlcore.core.trajectory import Group


@dataclass(frozen=True, eq=False)
class ReplayEntry:
    """A group in the queue. Checkpoints store its fields by their names."""

    group: Group
    uses: int = 0
    free_at: int = 0  # the version from which it may be used again


@dataclass
class ReplayQueue:
    """Ages and cooldowns count steps, so the order never depends on the machine's speed."""

    priority: Callable[[ReplayEntry, int], float]  # of an entry, at the policy's version
    capacity: int
    cooldown: int | None  # the steps that a used group sits out; None never reuses one
    max_staleness: int | None  # the age limit of a group's first use
    max_age: int | None  # and of its later ones
    held: list[ReplayEntry] = field(default_factory=list)  # in the order of arrival
    dropped: Counter[str] = field(default_factory=Counter)  # by cause: groups that left without any use

    def empty_copy(self) -> "ReplayQueue":
        return replace(self, held=[], dropped=Counter())

    def available(self, version: int) -> int:
        return len(self._usable(version))

    def add(self, groups: Iterable[Group]) -> None:
        self.held += map(ReplayEntry, groups)

    def take(self, count: int, version: int) -> list[ReplayEntry]:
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

    def _usable(self, version: int) -> list[ReplayEntry]:
        return [each for each in self.held if each.free_at <= version and not self._expires(each, version)]

    def _expires(self, entry: ReplayEntry, version: int) -> bool:
        limit = self.max_age if entry.uses else self.max_staleness
        return limit is not None and version - entry.group.version > limit

    def _ranked(self, entries: list[ReplayEntry], version: int) -> list[ReplayEntry]:
        """Highest priority first. Ties go to the oldest version, and then to the earliest arrival."""
        return sorted(entries, key=lambda each: (-self.priority(each, version), each.group.version))

    def _remove(self, entries: list[ReplayEntry], cause: str | None = None) -> None:
        gone = set(entries)
        self.held = [each for each in self.held if each not in gone]
        if cause:
            self.dropped[cause] += sum(not each.uses for each in entries)


INPUTS = ("version", "age", "uses", "rewards", "lengths", "prompt", "task_set")


def linear_decay(version: int, uses: int, decay: float = 0.1) -> float:
    return version - decay * uses


PRIORITIES: dict[str, Callable[..., float]] = {"linear_decay": linear_decay}


class Priority:
    """The function that `buffer.priority` names, with `buffer.args`."""

    def __init__(self, config: BufferConfig, *, has_rewards: bool = True) -> None:
        assert config.priority
        if clashes := sorted(set(INPUTS) & set(config.args)):
            raise UserError(
                f"buffer.args.{clashes[0]} would hide the built-in {clashes[0]}, an argument that rlcore passes "
                "itself; rename yours"
            )
        self._formula = Formula("buffer.priority", config.priority, PRIORITIES, INPUTS, config.args)
        self._has_rewards = has_rewards
        if "rewards" in self._formula.names and not has_rewards:
            raise UserError(f"{self._formula.label} needs rewards, and {NO_REWARDS}")
        for name, value in config.args.items():
            if not self._formula.takes(name):
                raise UserError(f"buffer.args.{name} has no effect: {self._formula.label} has no such argument")
            if self._formula.is_builtin and not (_is_finite(value) and value >= 0):
                raise UserError(f"buffer.args.{name}={value!r} must be a number of at least 0")

    def __call__(self, entry: ReplayEntry, version: int) -> float:
        group = entry.group
        usable = [each for each in group.samples if (each.score if self._has_rewards else not each.is_left_out)]
        if not usable:  # nothing can be learned from it, and a user's function need not expect that
            return -math.inf
        rewards = np.array([each.score.reward for each in usable if each.score])
        lengths = np.array([each.trajectory.scored for each in usable] if self._formula.takes("lengths") else [])
        values = group.version, version - group.version, entry.uses, rewards, lengths, group.prompt, group.task_set
        try:
            priority = self._formula(dict(zip(INPUTS, values, strict=True)))
        except RunError as error:
            raise SourceFailed(str(error)) from None
        if not _is_finite(priority):
            raise SourceFailed(f"{self._formula.label} must return a finite number; it returned {priority!r:.80}")
        return float(priority)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real | np.bool_) and math.isfinite(value)
