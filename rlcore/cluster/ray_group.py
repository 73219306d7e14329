"""Calling Ray actors, so that every wait ends: with the answers, the first real failure, or the deadline."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore.cluster.call_phases import MEMORY_ADVICE, Deadline
from rlcore.cluster.launcher import PeerLost
from rlcore.cluster.roll_call import Contact, describe_hang, overdue
from rlcore.config.schema.running import DeadlineConfig
from rlcore.core.background import check_cancelled
from rlcore.core.errors import RankFailure, first_line
from rlcore.core.workers import Call, WorkerGroup

_ROOT_CAUSE_SECONDS = 15  # how long after a lost connection to wait for the failure behind it
_TICK_SECONDS = 0.5  # ticks are counted, not the clock, so a job that is suspended as a whole misses no deadline


@dataclass
class RayGroup(WorkerGroup):
    actors: dict[int, Any]  # by rank
    deadlines: DeadlineConfig
    contacts: Mapping[int, Contact] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = len(self.actors)

    def dispatch(self, calls: Sequence[Call]) -> "RayFuture":
        answers = {actor.run.remote(call): rank for (rank, actor), call in zip(self.actors.items(), calls, strict=True)}
        return RayFuture(answers, Deadline.of(calls[0].method, self.deadlines), self.contacts)

    def subset(self, ranks: range) -> "RayGroup":
        return replace(self, actors={rank: self.actors[rank] for rank in ranks})

    def set_up(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of the actors themselves, not of their workers."""
        answers = {getattr(actor, method).remote(*arguments): rank for rank, actor in self.actors.items()}
        return RayFuture(answers, Deadline.of("start", self.deadlines), self.contacts).result()


@dataclass(frozen=True)
class RayFuture:
    ranks: dict[Any, int]  # by Ray's reference to the answer
    deadline: Deadline
    contacts: Mapping[int, Contact]

    def result(self) -> list[Any]:
        """Takes the answers as they come: a failed rank's peers may be stuck in a collective for good."""
        import ray

        results, pending, waited = {}, list(self.ranks), 0.0
        consequence, give_up = None, float("inf")
        while pending and time.monotonic() < give_up:
            check_cancelled()
            if waited >= self.deadline.seconds and not consequence:
                raise RankFailure(self._hang(sorted(self.ranks[reference] for reference in pending)))
            ready, pending = ray.wait(pending, timeout=_TICK_SECONDS)
            waited += 0 if ready else _TICK_SECONDS
            for reference in ready:
                try:
                    results[reference] = ray.get(reference)
                except ray.exceptions.RayTaskError as error:
                    if not isinstance(error.cause, PeerLost):
                        raise error.cause from None
                    consequence, give_up = error.cause, min(give_up, time.monotonic() + _ROOT_CAUSE_SECONDS)
                except ray.exceptions.RayError as error:
                    raise RankFailure(f"{self._death(self.ranks[reference])}.\n{first_line(error)}") from None
        if consequence:
            raise consequence
        return [results[reference] for reference in self.ranks]

    def _hang(self, silent: list[int]) -> str:
        if not self.contacts:
            return overdue(self.deadline, silent)
        return describe_hang(self.deadline, {rank: self.contacts[rank] for rank in silent})

    def _death(self, rank: int) -> str:
        phase = self.deadline.phase
        return f"rank {rank} died; it may have run out of memory in the {phase} phase. If so, {MEMORY_ADVICE[phase]}"
