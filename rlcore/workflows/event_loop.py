"""The event loop of all episodes. It has a thread of its own, because the controller's block in calls to the ranks."""

import asyncio
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from rlcore.core.errors import RunError
from rlcore.workflows.play import CLEANUP_SECONDS

Result = TypeVar("Result")
_HOPS = 16  # more turns of the loop than lie between an event and the request that it leads to


class Work(NamedTuple):
    future: Future[None]
    has_ended: threading.Event  # a cancelled future is done before its coroutine is


class EventLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_ThreadPerCall())
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()
        self._is_stuck = False

    def start(self, coroutine: Coroutine[Any, Any, None]) -> Work:
        has_ended = threading.Event()

        async def watched() -> None:
            try:
                await coroutine
            finally:
                has_ended.set()

        return Work(asyncio.run_coroutine_threadsafe(watched(), self._loop), has_ended)

    def cancel(self, abandoned: Sequence[Work]) -> None:
        """It gets a moment to clean up."""
        end = time.monotonic() + (0 if self._is_stuck else CLEANUP_SECONDS + 1)
        for work in abandoned:
            self._loop.call_soon_threadsafe(work.future.cancel)  # only after it has begun
        for work in abandoned:
            work.has_ended.wait(max(0, end - time.monotonic()))

    def catch_up(self, meanwhile: Callable[[], None], timeout: float) -> None:
        """Wait until every episode waits for something, so that what they ask for together is submitted together."""
        idle, end = asyncio.run_coroutine_threadsafe(_hop(), self._loop), time.monotonic() + timeout
        while not wait([idle], 0.2).done:
            meanwhile()
            if time.monotonic() > end:
                self._is_stuck = True
                event_loop.cache_clear()
                stack = "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0], limit=4))
                raise RunError(
                    f"a workflow has blocked all episodes for workflow.timeout={timeout:g} seconds; "
                    f"await slow calls, or pass them to asyncio.to_thread. It is here:\n{stack.rstrip()}"
                )


@functools.cache
def event_loop() -> EventLoop:
    """One for the life of the process, so that a workflow's module may keep a client or a semaphore."""
    return EventLoop()


async def _hop() -> None:
    for _ in range(_HOPS):
        await asyncio.sleep(0)


class _ThreadPerCall(ThreadPoolExecutor):
    """For `asyncio.to_thread`. In a pool, slow calls would hold up the others, and a stuck one the process's exit."""

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
