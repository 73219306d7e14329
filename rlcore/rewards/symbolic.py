"""Asking a helper process whether two formulas are equal.

SymPy can compute for hours on a short reply, and inside one call of C, where no signal handler runs. Only a process
of its own can be stopped then, whichever thread has asked.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from rlcore.rewards import symbolic_process
from rlcore.rewards.failures import Unavailable

_idle: list[subprocess.Popen[bytes]] = []  # threads share it: `append` and `pop` are atomic
_ENDED_BY_OTHERS = (-signal.SIGKILL, -signal.SIGTERM)


def equals_any(given: str, references: Sequence[str], or_near: bool) -> bool:
    """A comparison that uses up its CPU time, or crashes, has not shown the answer to be right."""
    request = json.dumps([given, references, or_near]).encode() + b"\n"
    for _ in range(2):
        helper, reply = _helper(), b""
        assert helper.stdin and helper.stdout
        try:
            with suppress(BrokenPipeError):
                helper.stdin.write(request)
                helper.stdin.flush()
            if not (reply := helper.stdout.readline()):
                helper.wait()
        finally:
            _idle.append(helper) if reply else _end(helper)
        if helper.returncode not in _ENDED_BY_OTHERS:
            return reply == b"1\n"
    raise Unavailable("the process that compares formulas was killed twice")


def _helper() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        return _idle.pop()
    command = [sys.executable, "-P", symbolic_process.__file__]
    environment = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert helper.stdout
    if not helper.stdout.readline():
        _end(helper)
        raise Unavailable("the process that compares formulas could not start")
    return helper


def _end(helper: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), helper:
        helper.kill()


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())


os.register_at_fork(after_in_child=_idle.clear)  # a forked child must not read its parent's replies
