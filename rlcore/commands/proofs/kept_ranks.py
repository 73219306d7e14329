"""Ranks that build one worker after another. A new process would spend longer on imports than a check takes."""

from collections.abc import Callable
from typing import Any, TypeVar

from rlcore.cluster.hosted_worker import HostedWorker
from rlcore.cluster.launcher import Launcher, WorkerFactory
from rlcore.core.layout import Placement
from rlcore.core.seat import Seat
from rlcore.core.workers import Call, WorkerGroup

Result = TypeVar("Result")


class RankHost:
    """Stands on a rank in place of a worker, and passes a worker's calls on to the current one."""

    def __init__(self, seat: Seat) -> None:
        self._seat, self._hosted = seat, HostedWorker()
        self._worker: Any = None

    def __getattr__(self, method: str) -> Any:
        return getattr(self._worker, method)

    def replace_worker(self, factory: WorkerFactory) -> None:
        self._worker = self._hosted.replace(factory, self._seat)

    def apply(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(self._worker, *arguments)

    def close(self) -> None:
        self._hosted.release()


class KeptRanks:
    """A `Launcher` that asks the real one for new processes only when a placement needs other process groups."""

    restarts_ranks = False

    def __init__(self, launcher: Launcher) -> None:
        self.name, self.devices, self.machine = launcher.name, launcher.devices, launcher.machine
        self._launcher = launcher
        self._worlds: list[range] = []

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        if placement.worlds != self._worlds:
            host: Any = RankHost
            self._ranks, self._worlds = self._launcher.start(host, placement, threads), placement.worlds
        self._call("replace_worker", factory)
        return self._ranks

    def on_each_rank(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Calls `function(worker, *arguments)` there."""
        return self._call("apply", function, *arguments)

    def recover(self) -> bool:
        """After an error, which may have left the ranks in different collectives. Whether `start` may follow."""
        self._worlds = []
        return self._launcher.restarts_ranks or self.devices.count == 1

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self._ranks.dispatch([Call(method, arguments, {})] * self._ranks.size).result()
