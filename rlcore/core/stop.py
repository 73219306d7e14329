"""Ending a run where it can be saved: on a signal, or when its time is up."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlcore.core.errors import Terminated

OUT_OF_TIME = 75  # the exit status that means "try again later"


class Stopped(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for a failure."""

    def __init__(self, status: int, outcome: str = "", *, made_progress: bool = False) -> None:
        cause = "the time limit is reached" if status == OUT_OF_TIME else "interrupted"
        super().__init__(f"{cause}; {outcome}" if outcome else cause)
        self.status, self.made_progress = status, made_progress


class StopRequest:
    def __init__(self, at: float = math.inf) -> None:
        """`at` is a `time.time()`."""
        self._at, self._signals = at, list[int]()
        self.status: int | None = None  # the exit status, once someone has asked for a stop

    def ask(self, status: int | None) -> None:
        """The first status counts. None asks for nothing."""
        self.status = self.status or status

    def is_due(self) -> bool:
        return bool(self.status) or time.time() >= self._at

    def check(self) -> None:
        """Call it wherever work may be abandoned."""
        if self.is_due():
            raise Stopped(self.status or OUT_OF_TIME)

    def sleep(self, seconds: float) -> None:
        """Like `time.sleep`, but a stop ends it by raising `Stopped`."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, 0.2))

    @contextmanager
    def deferring_signals(self, notice: str = "") -> Iterator[None]:
        """The first signal only asks, and prints `notice`. One that the process was started to ignore stays ignored."""

        def handle(number: int, _: object) -> None:
            self._signals.append(number)
            # Schedulers and scripts may each pass on one SIGTERM. torchrun passes on a second Ctrl-C as one.
            if len(self._signals) > 1 and signal.SIGINT in self._signals:
                raise KeyboardInterrupt if self._signals[0] == signal.SIGINT else Terminated
            if notice and len(self._signals) == 1:
                with suppress(OSError):
                    os.write(2, f"{notice}\n".encode())  # the signal may have come in the middle of a print
            self.ask(128 + number)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {each: signal.signal(each, handle) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
