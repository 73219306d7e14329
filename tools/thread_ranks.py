"""Ranks as threads of one process, for tests and benchmarks that need the controller but no launcher."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from rlcore.core.workers import Call, SilentRanks, WorkerGroup


@dataclass(frozen=True)
class ThreadCall:
    futures: list[Future[Any]]

    def result(self) -> list[Any]:
        return [future.result() for future in self.futures]

    def tick(self) -> None:
        for future in self.futures:
            if future.done():
                future.result()


class ThreadRanks(WorkerGroup):
    """Each of `workers` answers its calls in order, as a Ray actor does. There are no deadlines."""

    def __init__(self, workers: Sequence[object], threads: Sequence[ThreadPoolExecutor] = ()) -> None:
        self.size, self._workers = len(workers), workers
        self._threads = threads or [ThreadPoolExecutor(1, "rank") for _ in workers]

    def dispatch(self, calls: Sequence[Call], silent_ranks: SilentRanks | None = None) -> ThreadCall:
        ranks = zip(self._workers, self._threads, calls, strict=True)
        return ThreadCall(
            [thread.submit(getattr(worker, call.method), *call.arguments) for worker, thread, call in ranks]
        )

    def subset(self, ranks: range) -> "ThreadRanks":
        return type(self)([self._workers[rank] for rank in ranks], [self._threads[rank] for rank in ranks])
