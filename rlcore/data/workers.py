"""Applying a function to a stream of inputs on several cores, with the results in order.

The workers are forked, as PyTorch's DataLoader's are. So they start at once with the tokenizer and the template loaded,
where a new interpreter would spend seconds and half a GiB on imports. They run only Python, Jinja and the tokenizer,
and never touch what the parent's threads, Ray or CUDA hold.

`concurrent.futures` is not used because its workers outlive a killed parent, and because it can hang at shutdown when a
scheduler's signal kills a worker that is sending a result.
"""

import gc
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

Input = TypeVar("Input")
Result = TypeVar("Result")
MAX_WORKERS = 8  # the parent, which reads the rows, cannot feed more


def worker_count() -> int:
    """One more than the cores, since a worker idles until its result is collected. On a single core, none."""
    cores = len(os.sched_getaffinity(0))
    return min(cores + 1, MAX_WORKERS) if cores > 1 else 0


def map_in_workers(
    function: Callable[[Input], Result], inputs: Iterator[Input], count: int
) -> Generator[tuple[Input, Result | None], None, None]:
    """Yields each input with its result, or with None if no worker has given one. The caller then does that work.

    If `inputs` raises, the results of the earlier inputs come first.
    """
    workers: dict[Connection, int] = {}  # each one's process id
    busy = deque[tuple[Input, Connection]]()  # a worker holds one input at a time, so neither side blocks the other
    try:
        while True:
            try:
                value = next(inputs)
            except Exception as error:
                while busy:
                    yield _collect(*busy.popleft())
                if isinstance(error, StopIteration):
                    return
                raise
            if len(workers) < count and (pipe := _start(function, workers)):
                _send(pipe, value, busy)
            elif busy:
                earlier, pipe = busy.popleft()
                finished = _collect(earlier, pipe)
                _send(pipe, value, busy)
                yield finished
            else:
                yield value, None
    finally:
        for pipe, pid in workers.items():
            pipe.close()
            with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored, a dead child is gone
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _send(pipe: Connection, value: Input, busy: deque[tuple[Input, Connection]]) -> None:
    with suppress(OSError):  # the worker has died, which `_collect` will find
        pipe.send(value)
    busy.append((value, pipe))


def _collect(value: Input, pipe: Connection) -> tuple[Input, Any]:
    try:
        return value, pipe.recv()
    except (EOFError, OSError):
        return value, None


def _start(function: Callable[[Any], Any], workers: dict[Connection, int]) -> Connection | None:
    """Adds a worker to `workers`. None if the system refuses another process."""
    try:
        ours, theirs = Pipe()
        pid = os.fork()
    except OSError:
        return None
    if pid == 0:
        try:
            for pipe in [ours, *workers]:  # so that the parent's death closes each worker's pipe
                pipe.close()
            _serve(function, theirs)
        finally:
            os._exit(0)  # without the parent's exit handlers and buffered output
    workers[ours] = pid
    theirs.close()
    return ours


def _serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    gc.freeze()  # the parent's garbage may have finalizers that talk to Ray or CUDA
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides what they mean, and ends its workers
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # that library's threads do not survive a fork
    while True:
        pipe.send(function(pipe.recv()))
