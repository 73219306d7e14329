"""One process that runs the reward functions. Every call ends by a deadline, with results or as a failure."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import UserError
from rlcore.rewards.conventions import RewardInputs
from rlcore.rewards.failures import Failure
from rlcore.rewards.function import Needs
from rlcore.rewards.values import Result

Function = tuple[str, str, dict[str, Any]]  # its block in the recipe, its name, and its arguments
_IMPORT_SECONDS = 600.0  # a reward's file may load a model
_SERVER = "import sys; sys.path.append(sys.argv[1]); from rlcore.rewards.server import serve; serve(int(sys.argv[2]))"


class RewardProcess:
    """One thread uses it at a time, and any may `close` it. After a crash or a kill, the next call starts it anew."""

    def __init__(self, functions: Sequence[Function], code: CodeSnapshot, timeout: float) -> None:
        self._functions, self._code, self._timeout = functions, code, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def start(self, meanwhile: Callable[[], None] = lambda: None) -> list[Needs]:
        """Imports the functions and checks their signatures. `meanwhile` may raise to abandon that."""
        with self._lock:
            if self._is_closed:
                raise UserError("the run is over")
            self._connection, theirs = Pipe()
            with theirs:
                command = [
                    sys.executable,
                    "-P",
                    "-u",
                    "-c",
                    _SERVER,
                    str(Path(__file__).parents[2]),
                    str(theirs.fileno()),
                ]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
                )
        too_late = f"importing it took over {_IMPORT_SECONDS:g} seconds"
        answer = self._ask((self._code, self._functions), _IMPORT_SECONDS, too_late, meanwhile)
        if isinstance(answer, list):
            return answer
        self._stop()
        names = " or ".join(f"{key}.name={name}" for key, name, _ in self._functions if ":" in name) or "the reward"
        raise UserError(f"{names}: {answer.reason}" if isinstance(answer, Failure) else answer)

    def call(self, function: int, batch: Sequence[RewardInputs]) -> list[Result]:
        try:
            if self._process is None:
                self.start()
        except (UserError, OSError) as error:
            return [Failure(f"its process could not be started: {error}", kind="unavailable")] * len(batch)
        too_late = f"it did not return within reward.timeout={self._timeout:g} seconds"
        answer = self._ask((function, batch), self._timeout, too_late)
        return answer if isinstance(answer, list) else [answer] * len(batch)

    def close(self) -> None:
        """A call in progress then fails at once."""
        with self._lock:
            self._is_closed = True
            self._kill()

    def _ask(self, message: object, seconds: float, too_late: str, meanwhile: Callable[[], None] = lambda: None) -> Any:
        end = time.monotonic() + seconds
        try:
            self._connection.send(message)
            while (left := end - time.monotonic()) > 0 or self._connection.poll():
                meanwhile()
                if self._connection.poll(max(0, min(left, 0.2))):
                    return self._connection.recv()
        except (EOFError, OSError):
            meanwhile()  # a scheduler's SIGTERM reaches every process, and is not the reward's failure
            return Failure(f"it ended its process, with status {self._stop(grace=1)}")
        self._stop()
        return Failure(too_late, kind="timeout")

    def _stop(self, grace: float = 0) -> int | None:
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        with self._lock:
            self._kill()
        self._connection.close()
        return process.returncode if process else None

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever the reward has started
            process.wait()
