"""Running a user's workflow to its end, its failure or its deadline.

No workflow runs on the orchestrator's event loop, so none can hold up the engines or the rewards. A plain `def` gets a
thread of its own, in which it may block. All `async def` workflows share a second event loop.
"""

import asyncio
import contextvars
import functools
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from subprocess import CalledProcessError
from typing import Any, TypeVar

from rlcore.config.schema.tasks import WorkflowConfig
from rlcore.core.errors import RunError
from rlcore.monitor.console import warn
from rlcore.rewards.results import Failure, Result, checked_value, http_status
from rlcore.workflows import episode
from rlcore.workflows.definition import Workflow
from rlcore.workflows.endpoint.access import KEY_PATTERN
from rlcore.workflows.endpoint.errors import THROTTLED
from rlcore.workflows.episode import Episode
from rlcore.workflows.state import MAX_TURNS, REFUSAL, EpisodeState, LimitReached

Returned = TypeVar("Returned")
CLEANUP_SECONDS = 10.0  # for the `finally` blocks of a workflow that is cancelled
_LOOK_SECONDS = 0.05  # between two looks at whether the shared loop is blocked
_WARN_SECONDS = 0.5  # a stall that lasts this long is named
_WORKFLOW = "the workflow"
_ADVICE = "await slow calls, pass them to asyncio.to_thread, or make the workflow a plain `def`"
# The reference is weak, because a task that a workflow starts, such as a client's keep-alive, may outlive the episode.
_EPISODE = contextvars.ContextVar[weakref.ref[EpisodeState] | None]("episode", default=None)


async def run_workflow(workflow: Workflow, state: EpisodeState, config: WorkflowConfig) -> Result:
    """The workflow's own reward, if it returns one."""
    loop = _shared_loop() if workflow.is_async else None
    if loop:
        state.begin(loop.clock, blocks=False)
        running, cancel = loop.start(_run_async(workflow, state, config), state)
    else:
        state.begin(time.monotonic, blocks=True)
        try:
            running = _ThreadPerCall().submit(_run_plain, workflow, state, config)
        except RuntimeError as error:
            raise RunError(
                f"{error}: each running episode of a plain `def` workflow needs a thread; limit them with "
                "workflow.concurrency"
            ) from None
    ended = asyncio.wrap_future(running)
    try:
        while not running.done():
            if loop:
                loop.check_is_not_stuck(config.timeout)
            if (left := config.timeout - state.own_seconds) <= 0:
                reason = (
                    f"it did not end within workflow.timeout={config.timeout:g} seconds, not counting the model's turns"
                )
                return Failure(reason, _WORKFLOW, "timeout")
            await asyncio.wait([ended], timeout=max(left, 0.1))
        return _without_keys(running.result())
    finally:
        state.end()  # a thread cannot be cancelled, but its next call of the episode now raises
        if not running.done() and not (loop and loop.is_stuck):
            if loop:
                cancel()
            await _wait_for_clean_up(ended)
        ended.cancel()


async def _wait_for_clean_up(ended: asyncio.Future[Result]) -> None:
    """A run that ends may cancel an episode several times, and none of those may cut its `finally` blocks short."""
    deadline, cancelled = time.monotonic() + CLEANUP_SECONDS, None
    while not ended.done() and (left := deadline - time.monotonic()) > 0:
        try:
            await asyncio.wait([ended], timeout=left)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        ended.cancel()
        raise cancelled


async def _run_async(workflow: Workflow, state: EpisodeState, config: WorkflowConfig) -> Result:
    try:
        return _result_of(await workflow(Episode(state, config.endpoint), **config.args), state)
    except BaseException as error:  # even SystemExit, which would end the event loop
        return _result_of_error(error, state)


def _run_plain(workflow: Workflow, state: EpisodeState, config: WorkflowConfig) -> Result:
    try:
        returned = workflow(Episode(state, config.endpoint), **config.args)
    except BaseException as error:
        return _result_of_error(error, state)
    if asyncio.iscoroutine(returned):
        returned.close()
        return Failure("it is a plain `def`, but returned a coroutine; make it `async def`, and await that", _WORKFLOW)
    return _result_of(returned, state)


def _result_of_error(error: BaseException, state: EpisodeState) -> Result:
    if _is_a_limits(error, state):
        return _result_of(None, state)
    failure = Failure.raised(error, _WORKFLOW)
    # The endpoint's own 429 is no outage. If it left the sample out, a flood of calls would escape a low reward.
    return replace(failure, kind="error") if THROTTLED in failure.reason else failure


def _is_a_limits(error: BaseException, state: EpisodeState) -> bool:
    """Through the endpoint, a limit arrives as a client's error, a framework's around that, or a program's end."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_a_limits(each, state) for each in error.exceptions)
    if isinstance(error, LimitReached):
        state.blame_limit(str(error))
        return True
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return any(
        (http_status(each) == 400 or isinstance(each, CalledProcessError) or REFUSAL in str(each))
        and state.blame_limit(str(each))
        for each in causes
    )


def _without_keys(result: Result) -> Result:
    """A failure is logged, and may quote a command line or a request."""
    return replace(result, reason=re.sub(KEY_PATTERN, "***", result.reason)) if isinstance(result, Failure) else result


def _result_of(returned: Any, state: EpisodeState) -> Result:
    if isinstance(returned, Failure):  # the workflow `command` words its own
        return returned
    if state.tree.turns:
        return None if returned is None else _value_of(returned, state)
    # Before its first turn the model cannot be the cause. So these are errors, and end a run in which they are many.
    if state.limit_hit == MAX_TURNS:
        reason = f"it made over {MAX_TURNS}={state.max_turns} calls at once, and gave up on them all"
        return Failure(f"the model had no turn: {reason}", _WORKFLOW)
    if state.limit_hit:
        reason = f"its first context filled {state.limit_hit}, at {state.max_length:,} tokens"
        return Failure(f"the model had no turn: {reason}. An agent's own prompt counts too", _WORKFLOW)
    verb = "called" if state.blocks else "awaited"
    return Failure(f"the model had no turn: it never {verb} generate(), and got no reply from base_url", _WORKFLOW)


def _value_of(returned: Any, state: EpisodeState) -> Result:
    value = checked_value(returned, of=_WORKFLOW, turns=len(state.tree.turns))
    if isinstance(value, Failure) or not isinstance(returned, Mapping):
        return value
    if returned.keys() == {"turn_rewards"} and isinstance(value.turn_rewards, list):  # the episode is still unscored
        for number, reward in enumerate(value.turn_rewards):
            state.turn_rewards[number] = state.turn_rewards.get(number, 0.0) + reward
        return None
    if "reward" in value.parts and len(value.parts) > 1 and "score" not in returned:
        _warn_of_sum()
    return value


@functools.cache
def _warn_of_sum() -> None:
    warn(
        "a workflow has returned a dict without `score`, so its `reward` and its other numbers are all added up; if "
        "only `reward` should count, rename it to `score`"
    )


class _SharedLoop:
    """The event loop of all `async def` workflows, and a thread that watches whether one of them blocks it.

    The watcher sends the loop a callback and waits for it to run. While that takes longer than one look, the loop is
    stalled. That time is charged only to the episode whose task is running, and `clock` stands still for the others.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_ThreadPerCall())
        self._loop.set_task_factory(self._new_task)
        self._episode_of: weakref.WeakKeyDictionary[asyncio.Task[Any], weakref.ref[EpisodeState] | None]
        self._episode_of = weakref.WeakKeyDictionary()
        self._running: set[asyncio.Task[Result]] = set()
        self._is_in_use = threading.Event()
        self._stalled_seconds = 0.0  # of all stalls so far
        self._held_seconds = 0.0  # for which the task that runs now has not let go
        self._named_places: set[tuple[str, int | None]] = set()
        self.is_stuck = False
        self._thread = threading.Thread(target=self._loop.run_forever, name="workflows", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="workflow stalls", daemon=True).start()

    def clock(self) -> float:
        return time.monotonic() - self._stalled_seconds

    def start(
        self, coroutine: Coroutine[Any, Any, Result], state: EpisodeState
    ) -> tuple[Future[Result], Callable[[], object]]:
        """Its result, and a function that cancels it. The result comes only when its clean-up has ended."""
        result, tasks = Future[Result](), list[asyncio.Task[Result]]()
        result.set_running_or_notify_cancel()

        def begin() -> None:
            _EPISODE.set(weakref.ref(state))
            tasks.append(task := self._loop.create_task(coroutine))
            self._running.add(task)
            task.add_done_callback(end)
            self._is_in_use.set()

        def end(task: asyncio.Task[Result]) -> None:
            self._running.remove(task)
            if not self._running:
                self._is_in_use.clear()
            result.set_result(None if task.cancelled() else task.result())

        self._loop.call_soon_threadsafe(begin, context=contextvars.Context())
        return result, lambda: self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())

    def check_is_not_stuck(self, timeout: float) -> None:
        """Code that blocks cannot be cancelled, so beyond the timeout the run must end."""
        if self._held_seconds > timeout:
            self.is_stuck = True
            _shared_loop.cache_clear()
            raise RunError(
                f"a workflow has blocked all episodes for workflow.timeout={timeout:g} seconds; {_ADVICE}. "
                f"It is here:\n{_last_frames(self._stack())}"
            )

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        """A task that a workflow starts belongs to its episode too."""
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._episode_of[task] = _EPISODE.get()
        return task

    def _watch(self) -> None:
        while self._is_in_use.wait() and not self.is_stuck:
            self._time_one_callback()
            time.sleep(_LOOK_SECONDS / 2)

    def _time_one_callback(self) -> None:
        """In `_watch`, which never returns, these variables would keep an episode alive, and its routes with it."""
        has_run, looked_at = threading.Event(), time.monotonic()
        self._loop.call_soon_threadsafe(has_run.set)
        holder, blocked_seconds = None, 0.0
        while not has_run.wait(_LOOK_SECONDS) and not self.is_stuck:
            seconds, looked_at = time.monotonic() - looked_at, time.monotonic()
            self._stalled_seconds += seconds
            task, stack = asyncio.current_task(self._loop), self._stack()
            self._held_seconds, holder = self._held_seconds + seconds if task is holder else 0.0, task
            # Decoding a reply or rendering a message is rlcore's work, and not the workflow's fault.
            if task and all(frame.filename != episode.__file__ for frame in stack):
                if (reference := self._episode_of.get(task)) and (state := reference()):
                    state.charge(seconds)
                if (blocked_seconds := blocked_seconds + seconds) >= _WARN_SECONDS:
                    self._name_once(stack)
                    blocked_seconds = 0.0
        if not self.is_stuck:
            self._held_seconds = 0.0

    def _name_once(self, stack: traceback.StackSummary) -> None:
        # The frame after rlcore's last is the workflow's own. Deeper ones change from one look to the next.
        own = max((at + 1 for at, frame in enumerate(stack[:-1]) if frame.filename == __file__), default=-1)
        if (place := (stack[own].filename, stack[own].lineno)) not in self._named_places:
            self._named_places.add(place)
            warn(f"a workflow is blocking all other episodes; {_ADVICE}. It is here:\n{_last_frames(stack)}")

    def _stack(self) -> traceback.StackSummary:
        return traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])


@functools.cache
def _shared_loop() -> _SharedLoop:
    """One for the life of the process, so that a workflow's module may keep a client or a semaphore."""
    return _SharedLoop()


def _last_frames(stack: traceback.StackSummary) -> str:
    return "".join(traceback.format_list(stack[-4:])).rstrip()


class _ThreadPerCall(ThreadPoolExecutor):
    """In a pool, slow calls would hold up the others, and a stuck one the exit of the process."""

    def submit(self, function: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Future[Returned]:
        future: Future[Returned] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
