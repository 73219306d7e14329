"""Calling Ray actors, so that every wait ends: with the answers, the first real failure, or the deadline."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rlcore.cluster.deadlines import MEMORY_ADVICE, Contact, Deadline, describe_hang, overdue
from rlcore.cluster.rank_process import PeerLost
from rlcore.config.schema.running import DeadlineConfig
from rlcore.core.errors import RankFailure, first_line
from rlcore.core.workers import TICK_SECONDS, Call, SilentRanks, WorkerGroup

_ROOT_CAUSE_SECONDS = 15  # how long after a lost connection to wait for the failure behind it


@dataclass
class RayGroup(WorkerGroup):
    actors: dict[int, Any]  # by rank
    deadlines: DeadlineConfig
    contacts: Mapping[int, Contact] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = len(self.actors)

    def dispatch(self, calls: Sequence[Call], silent_ranks: SilentRanks | None = None) -> "RayCall":
        """A shared bulk argument goes into the object store once. Ranks read its arrays there, without a copy."""
        import ray

        users, bulks = Counter(id(call.bulk) for call in calls), {id(call.bulk): call.bulk for call in calls}
        stored = {key: ray.put(bulk) if bulk is not None and users[key] > 1 else bulk for key, bulk in bulks.items()}
        answers = {
            actor.run.remote(call._replace(bulk=None), stored[id(call.bulk)]): rank
            for (rank, actor), call in zip(self.actors.items(), calls, strict=True)
        }
        return RayCall(answers, Deadline.of(calls[0].method, self.deadlines), self.contacts, silent_ranks)

    def subset(self, ranks: range) -> "RayGroup":
        return replace(self, actors={rank: self.actors[rank] for rank in ranks})

    def call_actors(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of the actors themselves, not of their workers."""
        answers = {getattr(actor, method).remote(*arguments): rank for rank, actor in self.actors.items()}
        return RayCall(answers, Deadline.of("start", self.deadlines), self.contacts).result()


class RayCall:
    """It takes the answers as they come, because a failed rank's peers may be stuck in a collective for good."""

    def __init__(
        self,
        ranks: dict[Any, int],
        deadline: Deadline,
        contacts: Mapping[int, Contact],
        silent_ranks: SilentRanks | None = None,
    ) -> None:
        """`ranks` are by Ray's reference to their answer."""
        self._ranks, self._deadline, self._contacts, self._silent_ranks = ranks, deadline, contacts, silent_ranks
        self._pending, self._results, self._waited = list(ranks), dict[Any, Any](), 0.0

    def result(self) -> list[Any]:
        while self._pending:
            if not self._take_answer(TICK_SECONDS):
                self._count_tick()
        return [self._results[reference] for reference in self._ranks]

    def tick(self) -> None:
        while self._pending and self._take_answer(0):
            pass
        self._count_tick()

    def _take_answer(self, timeout: float) -> bool:
        try:
            return self._next_answer(timeout)
        except PeerLost as consequence:
            give_up = time.monotonic() + _ROOT_CAUSE_SECONDS
            while self._pending and time.monotonic() < give_up:
                with suppress(PeerLost):
                    self._next_answer(TICK_SECONDS)
            raise consequence from None

    def _next_answer(self, timeout: float) -> bool:
        import ray

        ready, self._pending = ray.wait(self._pending, timeout=timeout)
        for reference in ready:
            try:
                self._results[reference] = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                rank, phase = self._ranks[reference], self._deadline.phase
                raise RankFailure(
                    f"rank {rank} died; it may have run out of memory in the {phase} phase. "
                    f"If so, {MEMORY_ADVICE[phase]}.\n{first_line(error)}"
                ) from None
        return bool(ready)

    def _count_tick(self) -> None:
        silent = self._silent_ranks() if self._silent_ranks else sorted(self._ranks[each] for each in self._pending)
        self._waited = self._waited + TICK_SECONDS if silent else 0.0
        if self._waited < self._deadline.seconds:
            return
        if not self._contacts:
            raise RankFailure(overdue(self._deadline, silent))
        raise RankFailure(describe_hang(self._deadline, {rank: self._contacts[rank] for rank in silent}))
