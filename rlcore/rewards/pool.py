"""The processes that run a run's reward functions: up to `reward.concurrency`, with one call at a time in each.

A function runs on a main thread of its own there, where it can be killed. Every call ends by `reward.timeout`, with
results or as a failure.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rlcore.config.schema.tasks import RewardConfig
from rlcore.config.sets import RewardPart
from rlcore.core.child_process import ChildProcess
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import UserError
from rlcore.core.stop import StopRequest
from rlcore.rewards.function import Fields, RequiredInputs, RewardInputs, pack_inputs, serve
from rlcore.rewards.results import Failure, Result

_FunctionSpec = tuple[str, str, dict[str, Any]]  # its block in the recipe, its name, and its arguments
_IMPORT_SECONDS = 600.0  # a reward's file may load a model
_PATIENCE_SECONDS = 0.5  # a call waits this long before it gets a new process, so a reward that keeps up has only one


@dataclass(slots=True)
class _Call:
    function: int
    batch: list[Fields]
    future: asyncio.Future[list[Result]]
    has_started: bool = False


class RewardPool:
    """Entering it imports the functions and checks their signatures; `stop` can end the wait for that.

    Each process has a thread, which takes calls from one queue. So any event loop may call the pool, and a deadline
    holds even while that loop is busy.
    """

    def __init__(
        self,
        parts: Iterable[RewardPart],
        config: RewardConfig,
        stop: StopRequest | None = None,
        code: CodeSnapshot | None = None,
    ) -> None:
        self._config, self._stop, self._code = config, stop, code or CodeSnapshot()
        self._functions: list[_FunctionSpec] = []
        for spec in map(_spec_of, parts):
            if spec not in self._functions:
                self._functions.append(spec)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._workers: dict[_RewardProcess, threading.Thread] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def __enter__(self) -> Self:
        try:
            self._add_process()
            (first,) = self._workers
            self._needs = first.start(self._stop) if self._functions else []
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Calls that are running or waiting then fail at once."""
        with self._lock:
            self._is_closed = True
        for process in self._workers:
            process.close()
            self._calls.put(None)
        for thread in self._workers.values():
            thread.join()

    def needs(self, part: RewardPart) -> RequiredInputs:
        return self._needs[self._functions.index(_spec_of(part))]

    async def call(self, part: RewardPart, batch: Sequence[RewardInputs]) -> list[Result]:
        """A retry repeats the whole call, and replaces only the results that have failed."""
        function = self._functions.index(_spec_of(part))
        packed = [pack_inputs(inputs, self._needs[function].fields) for inputs in batch]
        results = await self._call_once(function, packed)
        for retry in range(self._config.retries):
            if not any(isinstance(result, Failure) for result in results):
                break
            await asyncio.sleep(self._config.retry_seconds * 2**retry)
            again = await self._call_once(function, packed)
            results = [new if isinstance(old, Failure) else old for old, new in zip(results, again, strict=True)]
        return results

    async def _call_once(self, function: int, batch: list[Fields]) -> list[Result]:
        loop = asyncio.get_running_loop()
        call = _Call(function, batch, loop.create_future())
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the reward pool is closed")
            self._calls.put(call)
        timer = loop.call_later(_PATIENCE_SECONDS, self._grow_if_waiting, call)
        try:
            return await call.future
        finally:
            timer.cancel()

    def _grow_if_waiting(self, call: _Call) -> None:
        if not call.has_started:
            self._add_process()

    def _add_process(self) -> None:
        with self._lock:
            if len(self._workers) < self._config.concurrency and not self._is_closed:
                process = _RewardProcess(self._functions, self._code, self._config.timeout)
                self._workers[process] = threading.Thread(target=self._work, args=[process], name="reward", daemon=True)
                self._workers[process].start()

    def _work(self, process: "_RewardProcess") -> None:
        while call := self._calls.get():
            call.has_started = True
            if call.future.cancelled():
                continue
            outcome: list[Result] | Exception
            try:
                outcome = process.call(call.function, call.batch)
            except Exception as error:  # such as a row that cannot be pickled
                outcome = error
            with suppress(RuntimeError):  # the caller's loop has closed
                call.future.get_loop().call_soon_threadsafe(_resolve, call.future, outcome)


def _resolve(future: asyncio.Future[list[Result]], outcome: list[Result] | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def _spec_of(part: RewardPart) -> _FunctionSpec:
    return part.key, part.name, part.args


class _RewardProcess:
    """One thread uses it at a time, and any may `close` it. After a crash or a kill, the next call starts it anew."""

    def __init__(self, functions: Sequence[_FunctionSpec], code: CodeSnapshot, timeout: float) -> None:
        self._functions, self._code, self._timeout = functions, code, timeout
        self._child: ChildProcess | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def start(self, stop: StopRequest | None = None) -> list[RequiredInputs]:
        """Imports the functions and checks their signatures."""
        with self._lock:
            if self._is_closed:
                raise UserError("the run is over")
            self._child = child = ChildProcess(serve)
        reply = self._request((self._code, self._functions), _IMPORT_SECONDS, stop)
        if isinstance(reply, list):
            return reply
        child.kill()
        self._child = None
        if isinstance(reply, str):
            raise UserError(reply)
        names = " or ".join(f"{key}.name={name}" for key, name, _ in self._functions if ":" in name) or "the reward"
        raise UserError(f"{names}: {reply.reason if reply else f'importing it took over {_IMPORT_SECONDS:g} seconds'}")

    def call(self, function: int, batch: Sequence[Fields]) -> list[Result]:
        try:
            if self._child is None:
                self.start()
        except (UserError, OSError) as error:
            return [Failure(f"its process could not be started: {error}", kind="unavailable")] * len(batch)
        reply = self._request((function, batch), self._timeout)
        if reply is None:
            reply = Failure(f"it did not return within reward.timeout={self._timeout:g} seconds", kind="timeout")
        return reply if isinstance(reply, list) else [reply] * len(batch)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if child := self._child:
                child.kill()

    def _request(self, message: object, seconds: float, stop: StopRequest | None = None) -> Any:
        """Returns the reply, or a `Failure` if the process ends. At the deadline, kills it and returns None."""
        child, deadline = self._child, time.monotonic() + seconds
        assert child
        child.send(message)
        while True:
            left = deadline - time.monotonic()
            try:
                return child.receive(min(left, 0.2) if stop else left)
            except TimeoutError:
                if stop:
                    stop.check()
                if time.monotonic() >= deadline:
                    child.kill()
                    self._child = None
                    return None
            except EOFError:
                if stop:  # a scheduler's SIGTERM reaches every process, and is not the reward's failure
                    stop.check()
                status = child.wait(seconds=1)
                self._child = None
                return Failure(f"it ended its process, with status {status}")
