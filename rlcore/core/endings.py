"""From how a command has ended to its message and its exit status."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rlcore.core.errors import RankFailure, RunError, Terminated, UserError
from rlcore.core.scheduler import ask_for_requeue
from rlcore.core.stop import OUT_OF_TIME, Stopped
from rlcore.core.torchrun import prevent_restart


class Ending(NamedTuple):
    status: int
    error: str | None = None


def run_to_its_end(command: Callable[[], object]) -> Ending:
    try:
        with _unwinding_on_sigterm():
            command()
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if not isinstance(error, RankFailure):
            prevent_restart()
        return Ending(2 if isinstance(error, UserError) else 1, str(error))
    except Stopped as stop:
        print(stop, file=sys.stderr, flush=True)
        if stop.status == OUT_OF_TIME and stop.made_progress:  # else every later allocation would end the same way
            ask_for_requeue()
        prevent_restart()
        return Ending(stop.status)
    except KeyboardInterrupt as stop:
        if os.environ.get("LOCAL_RANK", "0") == "0":  # one line for each machine
            print("interrupted", file=sys.stderr)
        return Ending(128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT))
    return Ending(0)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Afterwards the process is ending anyway, and torchrun's signal would only bury its message under a traceback."""
    is_running = True

    def terminate(*_: object) -> None:
        if is_running:
            raise Terminated

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        is_running = False
