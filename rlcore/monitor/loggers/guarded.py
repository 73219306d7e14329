"""A logger in a thread of its own, so that neither its errors nor its waits reach the run."""

import copy
import queue
import threading
from collections.abc import Callable
from typing import Any

from rlcore.core.user_code import users_traceback
from rlcore.monitor.console import warn
from rlcore.monitor.loggers.protocol import Logger

MAX_WAITING = 2000  # calls


class GuardedLogger:
    def __init__(self, name: str, make: Callable[[], Logger]) -> None:
        self._name, self._make = name, make
        self._logger: Logger | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._caught_up = threading.Event()
        self._caught_up.set()
        self._jobs.put(self._start)
        self._thread = threading.Thread(target=self._work, name=f"logger {name}", daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> None:
        if self._jobs.qsize() >= MAX_WAITING:
            return self._warn_once("behind", f"is {MAX_WAITING} calls behind, so it misses steps")
        own = copy.deepcopy(arguments)
        self._jobs.put(lambda: self._call(method, own))

    def catch_up(self, seconds: float) -> None:
        """One that is still behind from the last time is not waited for again."""
        if self._caught_up.is_set():
            self._caught_up.clear()
            self._jobs.put(self._caught_up.set)
            self._caught_up.wait(seconds)

    def close(self, seconds: float) -> None:
        self._jobs.put(lambda: self._call("close", ()))
        self._jobs.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn_once("late", f"has not finished within {seconds:g} seconds, and may lack the last steps")

    def _start(self) -> None:
        self._logger = self._make()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> None:
        if self._logger is not None and (method == "log" or hasattr(self._logger, method)):
            getattr(self._logger, method)(*arguments)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                job()
            except BaseException as error:  # also a library's sys.exit
                outcome = "goes on without it" if self._logger is None else "goes on, and keeps calling it"
                self._warn_once("failed", f"has failed; the run {outcome}:\n{users_traceback(error)}")

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"the logger {self._name} {text}")
