"""Running a function in a process of its own, so that a trial's crash or leak cannot reach the next."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rlcore.core.endings import Ending, run_to_its_end

_CHILD = (
    "import sys; sys.path.append(sys.argv[1]); from rlcore.commands.sweep.apart import serve; serve(int(sys.argv[2]))"
)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_apart(function: Callable[[], object]) -> Ending:
    """The child has a process group of its own, and gets each of our signals exactly once. They set the status."""
    received: list[int] = []
    with tempfile.TemporaryFile() as message:
        command = [sys.executable, "-P", "-c", _CHILD, str(Path(__file__).parents[3]), str(message.fileno())]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[message.fileno()], process_group=0)
        assert child.stdin

        def pass_on(number: int, _: object) -> None:
            received.append(number)
            child.send_signal(number)

        before = {each: signal.signal(each, pass_on) for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
        try:
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump(function, child.stdin)  # not by a file or an argument: a recipe may hold a password
                child.stdin.flush()
                child.wait()
            status = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        message.seek(0)
        error = message.read().decode() or None
    if received:
        return Ending(128 + received[0])
    if status < 0:
        return Ending(1, f"its process was ended by signal {-status} ({signal.strsignal(-status)})")
    return Ending(status, error or ("it has crashed; the traceback is above" if status == 1 else None))


def serve(descriptor: int) -> None:
    def work() -> None:
        pipe = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        function = pickle.load(pipe)
        threading.Thread(target=_die_with_parent, args=(pipe,), daemon=True).start()
        function()

    os.set_inheritable(descriptor, False)
    ending = run_to_its_end(work)
    os.write(descriptor, (ending.error or "").encode(errors="backslashreplace"))
    sys.exit(ending.status)


def _die_with_parent(pipe: IO[bytes]) -> None:
    """Else the trial of a killed sweep would keep its folder from the next one."""
    os.read(pipe.fileno(), 1)
    os.kill(os.getpid(), signal.SIGKILL)
