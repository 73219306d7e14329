"""What a workflow gets: one sample of one task, and the means to talk to the model."""

import copy
import time
from collections.abc import Awaitable, Callable, Sequence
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

Generate = Callable[[TokenIds, Sampling, Stream], Awaitable[Trajectory]]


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
    _own_seconds: float = 0.0
    _own_since: float | None = None  # None while the model writes

    def begin(self) -> None:
        self._own_since = time.monotonic()

    @property
    def own_seconds(self) -> float:
        """The workflow's own time. How long a turn takes depends on the other episodes."""
        return self._own_seconds + (0 if self._own_since is None else time.monotonic() - self._own_since)

    @property
    def finish_reason(self) -> FinishReason:
        turns = self.conversation.tokens.turns
        return "length" if self.limit_hit else turns[-1][1].finish_reason if turns else "abort"

    def check_is_free(self) -> None:
        if self.is_over or self._own_since is None:
            raise RuntimeError(
                "the episode is over" if self.is_over else "the model is still writing; await its turn first"
            )

    async def take_turn(self, sampling: Sampling) -> Reply:
        self.check_is_free()
        self.conversation.open_reply()
        tokens = self.conversation.tokens
        room = self.max_length - len(tokens.ids)
        if len(tokens.turns) == self.max_turns or room < 1:
            self.limit_hit = "workflow.max_tokens or the model's context" if room < 1 else "workflow.max_turns"
            raise LimitReached(f"{self.limit_hit} allows no further turn")
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        self._own_seconds, self._own_since = self.own_seconds, None
        try:
            turn = await self.generate(tokens.ids, sampling, self.stream._replace(turn=len(tokens.turns)))
        finally:
            self._own_since = time.monotonic()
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

    async def generate(self, *, max_new_tokens: int | None = None, stop: str | Sequence[str] | None = None) -> Reply:
        """One turn of the model. `max_new_tokens` can lower the recipe's limit, and `stop` replaces its strings."""
        state, sampling = self._state, self._state.sampling
        usual = sampling.stop_strings + state.tool_format.stop_strings(state.task.tools)
        stops = usual if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        limit = sampling.max_new_tokens if max_new_tokens is None else max_new_tokens
        if not isinstance(limit, int) or limit < 1 or not all(text and isinstance(text, str) for text in stops):
            raise ValueError(
                f"max_new_tokens={limit!r} must be a whole number from 1, and stop={stops!r} hold only text"
            )
        return await state.take_turn(
            replace(sampling, max_new_tokens=min(limit, sampling.max_new_tokens), stop_strings=stops)
        )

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
