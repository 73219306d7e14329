"""All engine replicas, as one engine."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rlcore.core.engine import Completion, Request
from rlcore.core.layout import Placement
from rlcore.core.workers import Worker, WorkerGroup


class EnginePool:
    """Implements `rlcore.core.engine.Engine`. The TP ranks of a replica get the same calls and answer alike."""

    def __init__(self, workers: WorkerGroup, placement: Placement) -> None:
        self._ranks, self._tp = workers.subset(placement.engine_ranks), placement.engine_tp
        self._in_flight: list[dict[int, int]] = [{} for _ in range(placement.replicas)]  # request id -> its most tokens

    def submit(self, requests: Sequence[Request]) -> None:
        """Each goes to the least loaded replica. Siblings stay together, unless that would leave replicas idle."""
        per_replica: list[list[Request]] = [[] for _ in self._in_flight]
        loads = [sum(tokens.values()) for tokens in self._in_flight]
        fair_share = -(-len(requests) // len(loads))
        for _, same_prompt in groupby(requests, key=lambda request: request.prompt_ids.tobytes()):
            siblings = list(same_prompt)
            for start in range(0, len(siblings), fair_share):
                replica = loads.index(min(loads))
                for request in siblings[start : start + fair_share]:
                    tokens = len(request.prompt_ids) + request.sampling.max_new_tokens
                    per_replica[replica].append(request)
                    self._in_flight[replica][request.id] = tokens
                    loads[replica] += tokens
        self._ranks.call_each(Worker.submit, [own for own in per_replica for _ in range(self._tp)]).result()

    def poll(self) -> list[Completion]:
        finished = []
        for replica, completions in enumerate(self._ranks.call_all(Worker.poll).result()[:: self._tp]):
            for completion in completions:
                del self._in_flight[replica][completion.request_id]
                finished.append(replace(completion, trajectory=replace(completion.trajectory, replica=replica)))
        return finished

    def abort(self, request_ids: Sequence[int]) -> None:
        self._ranks.call_all(Worker.abort, request_ids).result()

    def pause(self) -> None:
        self._ranks.call_all(Worker.pause).result()

    def resume(self) -> None:
        self._ranks.call_all(Worker.resume).result()
