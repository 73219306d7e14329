"""Calling the reward so that every call ends by a deadline, as a score or as a reported failure."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from rlcore.config.schema import RewardConfig
from rlcore.core.errors import UserError
from rlcore.core.trajectory import Score
from rlcore.tasks.reward_function import AnswerNeed, RewardInputs

_IMPORT_SECONDS = 600.0  # a reward's file may load a model
_SERVER = (
    "import sys; sys.path.append(sys.argv[1]); from rlcore.tasks.reward_server import serve; serve(int(sys.argv[2]))"
)


@dataclass(frozen=True)
class RewardFailure:
    reason: str


class Scorer:
    """Entering it imports the reward and checks its signature."""

    answer_need: AnswerNeed

    def __init__(self, config: RewardConfig, meanwhile: Callable[[], None] = lambda: None) -> None:
        """`meanwhile` is called during every wait, and may raise to abandon it."""
        self._config, self._meanwhile = config, meanwhile
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def score(self, inputs: RewardInputs) -> Score | RewardFailure:
        if self._process is None:
            self._start()
        timeout = self._config.timeout
        result, error = self._ask(inputs, timeout, f"it did not return within reward.timeout={timeout:g} seconds")
        return Score(*result) if error is None else RewardFailure(error)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-c", _SERVER, str(Path(__file__).parents[2]), str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        order = (self._config.name, self._config.args)
        self.answer_need, error = self._ask(
            order, _IMPORT_SECONDS, f"importing it took over {_IMPORT_SECONDS:g} seconds"
        )
        if error is not None:
            crashed = self._process is None
            self._stop()
            raise UserError(f"reward.name={self._config.name}: {error}" if crashed else error)

    def _ask(self, message: object, seconds: float, too_late: str) -> tuple[Any, str | None]:
        try:
            self._connection.send(message)
            if self._is_answered_within(seconds):
                result, error = self._connection.recv()
                return result, error
        except (EOFError, ConnectionError):
            self._meanwhile()  # a scheduler's SIGTERM reaches every process, and is not the reward's failure
            return None, f"it ended its process, with status {self._stop(grace=1)}"
        self._stop()
        return None, too_late

    def _is_answered_within(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self._meanwhile()
            if self._connection.poll(min(left, 0.2)):
                return True
        return False

    def _stop(self, grace: float = 0) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever the reward has started
        self._connection.close()
        return process.wait()
