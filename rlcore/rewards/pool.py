"""All of a run's reward functions, in up to `reward.concurrency` processes."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from rlcore.config.schema.tasks import RewardConfig
from rlcore.config.sets import RewardPart
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.rewards.conventions import RewardInputs
from rlcore.rewards.failures import Failure
from rlcore.rewards.function import Needs
from rlcore.rewards.process import Function, RewardProcess
from rlcore.rewards.values import Result

_PATIENCE_SECONDS = 0.5  # a call waits this long before it gets a new process, so a quick reward only ever has one


class RewardPool:
    """Entering it imports the functions and checks their signatures."""

    def __init__(
        self,
        parts: Iterable[RewardPart],
        config: RewardConfig,
        meanwhile: Callable[[], None] = lambda: None,
        code: CodeSnapshot | None = None,
    ) -> None:
        self._config, self._meanwhile, self._code = config, meanwhile, code or CodeSnapshot()
        self._functions: list[Function] = []
        for part in parts:
            self._functions += [_function(part)] * (_function(part) not in self._functions)
        self._threads = ThreadPoolExecutor(config.concurrency, thread_name_prefix="reward")
        self._idle: queue.LifoQueue[RewardProcess] = queue.LifoQueue()
        self._processes: list[RewardProcess] = []
        self._lock, self._is_closed = threading.Lock(), False

    def __enter__(self) -> Self:
        try:
            self._idle.put(first := self._new_process())
            self._needs = first.start(self._meanwhile) if self._functions else []
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.close()
        self._threads.shutdown(cancel_futures=True)

    def needs(self, part: RewardPart) -> Needs:
        return self._needs[self._functions.index(_function(part))]

    async def call(self, part: RewardPart, batch: Sequence[RewardInputs]) -> list[Result]:
        """A retry repeats the whole call, and replaces only the results that have failed."""
        loop, function = asyncio.get_running_loop(), self._functions.index(_function(part))
        results = await loop.run_in_executor(self._threads, self._call, function, batch)
        for retry in range(self._config.retries):
            if not any(isinstance(result, Failure) for result in results):
                break
            await asyncio.sleep(self._config.retry_seconds * 2**retry)
            again = await loop.run_in_executor(self._threads, self._call, function, batch)
            results = [new if isinstance(old, Failure) else old for old, new in zip(results, again, strict=True)]
        return results

    def _call(self, function: int, batch: Sequence[RewardInputs]) -> list[Result]:
        try:
            process = self._idle.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:  # each of the others has a thread, so there are never more processes than threads
            process = self._new_process()
        try:
            return process.call(function, batch)
        finally:
            self._idle.put(process)

    def _new_process(self) -> RewardProcess:
        with self._lock:
            self._processes.append(process := RewardProcess(self._functions, self._code, self._config.timeout))
            if self._is_closed:
                process.close()
        return process


def _function(part: RewardPart) -> Function:
    return part.key, part.name, part.args
