"""The engine replicas of all ranks, as one engine."""

from collections.abc import Sequence
from itertools import groupby

from rlcore.core.engine import Completion, Request
from rlcore.core.workers import Worker, WorkerGroup


class EnginePool:
    """Implements `rlcore.core.engine.Engine`."""

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._in_flight: list[set[int]] = [set() for _ in range(workers.size)]

    def submit(self, requests: Sequence[Request]) -> None:
        """Siblings stay together, to share a prefill, unless that would leave replicas idle."""
        per_replica: list[list[Request]] = [[] for _ in self._in_flight]
        fair_share = -(-len(requests) // self._workers.size)
        for _, same_prompt in groupby(requests, key=lambda request: request.prompt_ids.tobytes()):
            siblings = list(same_prompt)
            for start in range(0, len(siblings), fair_share):
                part = siblings[start : start + fair_share]
                replica = min(range(self._workers.size), key=lambda index: len(self._in_flight[index]))
                per_replica[replica] += part
                self._in_flight[replica].update(request.id for request in part)
        self._workers.call_each(Worker.submit, per_replica).result()

    def poll(self) -> list[Completion]:
        per_replica = self._workers.call_all(Worker.poll).result()
        for in_flight, completions in zip(self._in_flight, per_replica, strict=True):
            in_flight.difference_update(completion.request_id for completion in completions)
        return [completion for completions in per_replica for completion in completions]

    def abort(self, request_ids: Sequence[int]) -> None:
        self._workers.call_all(Worker.abort, request_ids).result()

    def pause(self) -> None:
        self._workers.call_all(Worker.pause).result()

    def resume(self) -> None:
        self._workers.call_all(Worker.resume).result()
