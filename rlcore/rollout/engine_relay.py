"""The controller's one way to the engines. Episodes ask for turns on the event loop, where no call may block."""

import itertools
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from rlcore.core.engine import Engine, Request, Sampling, Stream
from rlcore.core.trajectory import TokenIds, Trajectory


class EngineRelay:
    """Engines generate only while they are polled. In an asynchronous run, two threads take turns at that."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._ids = engine, itertools.count()
        self._asked: queue.SimpleQueue[tuple[Request, Future[Trajectory]]] = queue.SimpleQueue()
        self._submitted: dict[int, Future[Trajectory]] = {}
        self._in_use, self._next_in_line = threading.Lock(), threading.Lock()
        self._failure: BaseException | None = None
        self.news = threading.Event()  # set it to end an idle `exchange`
        self.busy_seconds = 0.0  # that the engines have generated

    def ask(self, ids: TokenIds, sampling: Sampling, stream: Stream) -> Future[Trajectory]:
        future: Future[Trajectory] = Future()
        self._asked.put((Request(next(self._ids), ids, sampling, stream), future))
        self.news.set()
        return future

    def exchange(self) -> None:
        """Submit all that has been asked for in one call, and hand out what one poll finishes."""
        with self._turn():
            asked = [self._asked.get() for _ in range(self._asked.qsize())]
            if new := [(request, future) for request, future in asked if future.set_running_or_notify_cancel()]:
                self._submitted |= {request.id: future for request, future in new}
                self._engine.submit([request for request, _ in new])
            if is_busy := bool(self._submitted):
                self._poll()
        if not is_busy:
            self.news.wait(0.2)
        self.news.clear()

    def abandon(self, turns: Iterable[Future[Trajectory]]) -> None:
        """End those that still run. A workflow that was cancelled in mid-turn has left its request behind."""
        if left := {future for future in turns if not future.done() and not future.cancel()}:
            with self._turn():
                self._engine.abort([key for key, future in self._submitted.items() if future in left])
                while not all(future.done() for future in left):
                    self._poll()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a weight sync. Unfinished replies keep their tokens, and go on afterwards."""
        with self._turn():
            if self._submitted:
                self._engine.pause()
            yield
            if self._submitted:
                self._engine.resume()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._next_in_line:  # else the thread that polls would take the lock again at once, and for ever
            self._in_use.acquire()
        try:
            if self._failure:  # the engines may hang, and the other thread must not wait for them too
                raise self._failure
            yield
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._in_use.release()

    def _poll(self) -> None:
        start = time.perf_counter()
        for completion in self._engine.poll():
            self._submitted.pop(completion.request_id).set_result(completion.trajectory)
        self.busy_seconds += time.perf_counter() - start
