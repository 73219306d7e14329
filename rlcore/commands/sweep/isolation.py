"""Running a function in a process of its own, so that a trial's crash or leak cannot reach the next trial."""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from rlcore.core.child_process import Channel, ChildProcess
from rlcore.core.endings import Ending, run_to_its_end

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MAX_ERROR_CHARACTERS = 10_000  # the message waits in the socket's buffer until the child has exited


def run_isolated(function: Callable[[], object]) -> Ending:
    """Each SIGINT or SIGTERM is passed on to the child exactly once, and the first one sets the status."""
    child, received = ChildProcess(_run), list[int]()

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(number)

    before = {each: signal.signal(each, pass_on) for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        child.send(function)  # not in a file or an argument: a recipe may hold a password
        status = child.wait()
    finally:
        child.kill()
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        return Ending(128 + received[0])
    if status < 0:
        return Ending(1, f"its process was ended by signal {-status} ({signal.strsignal(-status)})")
    with suppress(EOFError, TimeoutError):
        return Ending(status, child.receive(seconds=0))
    return Ending(status, "it has crashed; the traceback is above" if status == 1 else None)


def _run(parent: Channel) -> None:
    ending = run_to_its_end(lambda: parent.receive()())
    if ending.error:
        parent.send(ending.error[:_MAX_ERROR_CHARACTERS])
    sys.exit(ending.status)
