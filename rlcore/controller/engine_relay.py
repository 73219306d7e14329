"""Episodes ask for their turns on the event loop's thread, and only the controller's thread may call the ranks."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import Future

from rlcore.core.engine import Engine, Request, Sampling, Stream
from rlcore.core.trajectory import TokenIds, Trajectory


class EngineRelay:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ids = engine, itertools.count()
        self._asked: queue.SimpleQueue[tuple[Request, Future[Trajectory]]] = queue.SimpleQueue()
        self._submitted: dict[int, Future[Trajectory]] = {}
        self.news = threading.Event()  # set it to end an idle `exchange`

    async def generate(self, ids: TokenIds, sampling: Sampling, stream: Stream) -> Trajectory:
        future: Future[Trajectory] = Future()
        self._asked.put((Request(next(self._ids), ids, sampling, stream), future))
        self.news.set()
        return await asyncio.wrap_future(future)

    def exchange(self) -> None:
        """Submit all that has been asked for in one call, and hand out what one poll finishes."""
        if new := self._take_asked():
            self._submitted |= {request.id: future for request, future in new}
            self._engine.submit([request for request, _ in new])
        if self._submitted:
            self._poll()
        else:
            self.news.wait(0.2)
        self.news.clear()

    def abandon(self) -> None:
        """Leave the engines idle. A workflow that was cancelled in mid-turn has left its request behind."""
        self._take_asked()
        if self._submitted:
            self._engine.abort(list(self._submitted))
        while self._submitted:
            self._poll()

    def _take_asked(self) -> list[tuple[Request, Future[Trajectory]]]:
        asked = [self._asked.get() for _ in range(self._asked.qsize())]
        return [(request, future) for request, future in asked if future.set_running_or_notify_cancel()]

    def _poll(self) -> None:
        for completion in self._engine.poll():
            self._submitted.pop(completion.request_id).set_result(completion.trajectory)
