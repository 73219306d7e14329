"""What a workflow gets: one sample of one task, and the means to talk to the model."""

import asyncio
import copy
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from rlcore.chat import thoughts
from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.tool_format import ToolFormat
from rlcore.core.engine import Sampling, Stream
from rlcore.core.trajectory import FinishReason, TokenIds, Trajectory
from rlcore.data.prompts import question_of
from rlcore.data.tasks import Task
from rlcore.workflows.conversation import Conversation

# Its last argument is the replica that holds the episode's earlier turns, if it has had any.
Generate = Callable[[TokenIds, Sampling, Stream, int | None], Future[Trajectory]]


class LimitReached(BaseException):
    """The episode has no turn or no token left. Uncaught, it ends the episode, which is then scored as it stands.

    It is no `Exception`, so that a loop that retries on errors does not go on for ever.
    """


@dataclass(frozen=True)
class Reply:
    text: str  # without the token that ended it, but with a stop string
    finish_reason: str  # "stop" or "length"
    _read_calls: Callable[[], list[ToolCall]] = field(repr=False, compare=False)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The well-formed calls in the text, in the model's own format. A call inside a thought is none."""
        return self._read_calls()


@dataclass
class EpisodeState:
    """The side of an episode that a workflow does not see."""

    task: Task
    conversation: Conversation
    tool_format: ToolFormat
    sampling: Sampling
    stream: Stream
    seed: int  # for the workflow's environment
    max_turns: int
    max_length: int  # in tokens, with the prompt
    generate: Generate
    limit_hit: str | None = None
    has_read: set[str] = field(default_factory=set)  # of "seed" and "row", which can make one prompt many problems
    is_over: bool = False
    last_reply: Reply | None = None
    results: int = 0  # how many results of tools the workflow has added
    results_before_reply: int = 0
    blocks: bool = False  # the workflow is a plain `def`, so `generate` waits for the reply
    _turn: Future[Trajectory] | None = None  # while the model writes
    _clock: Callable[[], float] = time.monotonic
    _own_seconds: float = 0.0
    _own_since: float | None = None  # None while the model writes

    def begin(self, clock: Callable[[], float], *, blocks: bool) -> None:
        self._clock, self.blocks, self._own_since = clock, blocks, clock()

    def end(self) -> None:
        """From any thread. It aborts a turn that the model is still writing."""
        self.is_over = True
        if turn := self._turn:
            turn.cancel()

    def charge(self, seconds: float) -> None:
        """For time in which the workflow has blocked the others, and the clock has stood still."""
        self._own_seconds += seconds

    @property
    def own_seconds(self) -> float:
        """The workflow's own time. How long a turn takes depends on the other episodes."""
        since = self._own_since
        return self._own_seconds + (0 if since is None else self._clock() - since)

    @property
    def finish_reason(self) -> FinishReason:
        turns = self.conversation.tokens.turns
        return "length" if self.limit_hit else turns[-1][1].finish_reason if turns else "abort"

    def check_is_free(self) -> None:
        if self.is_over:  # no `Exception`, so that a loop that retries on errors ends too
            raise asyncio.CancelledError("the episode is over")
        if self._turn:
            raise RuntimeError("the model is still writing; wait for its turn first")

    def sampling_for(self, max_new_tokens: int | None = None, stop: str | Sequence[str] | None = None) -> Sampling:
        usual = self.sampling.stop_strings + self.tool_format.stop_strings(self.task.tools)
        stops = usual if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        limit = self.sampling.max_new_tokens if max_new_tokens is None else max_new_tokens
        if not isinstance(limit, int) or limit < 1 or not all(text and isinstance(text, str) for text in stops):
            raise ValueError(
                f"max_new_tokens={limit!r} must be a whole number from 1, and stop={stops!r} hold only text"
            )
        return replace(self.sampling, max_new_tokens=min(limit, self.sampling.max_new_tokens), stop_strings=stops)

    def begin_turn(self, sampling: Sampling) -> None:
        """Submit the request. `await_turn` or `wait_for_turn` must follow."""
        self.check_is_free()
        self.conversation.open_reply()
        tokens = self.conversation.tokens
        room = self.max_length - len(tokens.ids)
        if len(tokens.turns) == self.max_turns or room < 1:
            self.limit_hit = "workflow.max_tokens or the model's context" if room < 1 else "workflow.max_turns"
            raise LimitReached(f"{self.limit_hit} allows no further turn")
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        if sampling.routes_from is not None and tokens.turns:  # the earlier turns have those of all that they read
            sampling = replace(sampling, routes_from=tokens.end - 1)
        replica = tokens.turns[-1][1].replica if tokens.turns else None
        self._own_seconds, self._own_since = self.own_seconds, None
        self._turn = self.generate(tokens.ids, sampling, self.stream._replace(turn=len(tokens.turns)), replica)
        if self.is_over:  # another thread has ended it just now, and has not seen this turn
            self._turn.cancel()

    async def await_turn(self) -> Reply:
        assert self._turn
        try:
            return self._add_turn(await asyncio.wrap_future(self._turn))
        finally:
            self._turn, self._own_since = None, self._clock()

    def wait_for_turn(self) -> Reply:
        assert self._turn
        try:
            return self._add_turn(self._turn.result())
        except CancelledError:
            raise asyncio.CancelledError("the episode is over") from None
        finally:
            self._turn, self._own_since = None, self._clock()

    def _add_turn(self, turn: Trajectory) -> Reply:
        if self.is_over:  # its sample may be in the making
            raise asyncio.CancelledError("the episode is over")
        # The turn may go on with a thought that an earlier one has opened.
        was_thinking = self.conversation.is_thinking
        text = self.conversation.add_turn(turn)
        calls = partial(self.tool_format.calls_in, thoughts.OPEN * was_thinking + text, self.task.tools, self.results)
        self.last_reply, self.results_before_reply = Reply(text, turn.finish_reason, calls), self.results
        return self.last_reply

    def next_unanswered_call(self) -> ToolCall | None:
        """Of the last reply, if its calls are answered in their order."""
        calls = self.last_reply.tool_calls if self.last_reply and self.tool_format.syntax else []
        return next(iter(calls[self.results - self.results_before_reply :]), None)


class Episode:
    """Only the tokens of `generate` are trained on. rlcore makes the episodes."""

    def __init__(self, state: EpisodeState) -> None:
        self._state, self._conversation = state, state.conversation

    @cached_property
    def row(self) -> dict[str, Any]:
        """The episode's own copy."""
        self._state.has_read.add("row")
        return copy.deepcopy(self._state.task.row)

    @cached_property
    def answer(self) -> Any:
        return copy.deepcopy(self._state.task.answer)

    @property
    def prompt(self) -> str:
        """The text of the task's last user message."""
        return question_of(self._state.task.messages)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the chat so far."""
        return copy.deepcopy(self._conversation.finished_messages)

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas that the prompt shows."""
        return copy.deepcopy(self._state.task.tools)

    @property
    def seed(self) -> int:
        """For an environment. The samples of a group share it, and a resumed run gives the same."""
        self._state.has_read.add("seed")
        return self._state.seed

    @property
    def turns_left(self) -> int:
        return self._state.max_turns - len(self._conversation.tokens.turns)

    def generate(self, *, max_new_tokens: int | None = None, stop: str | Sequence[str] | None = None) -> Any:
        """One turn of the model. In a plain `def` this returns the `Reply`; in an `async def`, await it.

        `max_new_tokens` can lower the recipe's limit, and `stop` replaces its stop strings.
        """
        state, sampling = self._state, self._state.sampling_for(max_new_tokens, stop)
        if state.blocks:
            state.begin_turn(sampling)
            return state.wait_for_turn()

        async def generate() -> Reply:
            state.begin_turn(sampling)
            return await state.await_turn()

        return generate()

    def add_message(self, role: str, content: str, **fields: Any) -> None:
        """End the model's turn, and add a message as the chat template writes it."""
        self._state.check_is_free()
        message = {"role": role, "content": _text(content), **fields}
        if role == "tool":  # some templates write which call a result answers
            if (call := self._state.next_unanswered_call()) and call.id:
                message = {"name": _text(call.name), "tool_call_id": call.id} | message
            self._state.results += 1
        self._conversation.add_message(message)

    def add_tool_result(self, call: ToolCall, result: str) -> None:
        """Answer a call in the form that the model expects."""
        state = self._state
        state.check_is_free()
        message = state.tool_format.result_message(replace(call, name=_text(call.name)), _text(result), state.results)
        self._conversation.add_result(message)
        state.results += 1

    def add_text(self, text: str) -> None:
        """Add text to the model's turn; if that has ended, the text begins the next. Special tokens count as such."""
        self._state.check_is_free()
        self._conversation.add_text(_text(text))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"an observation must be text, not {value!r:.80}; use str() or json.dumps()")
    return value.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair
