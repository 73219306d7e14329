"""What a workflow gets: one sample of one task, and the means to talk to the model."""

import copy
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from rlcore.chat import thoughts
from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import Message
from rlcore.chat.history import History
from rlcore.chat.roles import without_instructions
from rlcore.config.schema.tasks import EndpointConfig
from rlcore.core.engine import Sampling
from rlcore.core.token_tree import Turn
from rlcore.data.prompts import has_question, question_of
from rlcore.workflows.conversation import Conversation
from rlcore.workflows.definition import schema_of
from rlcore.workflows.endpoint.access import Access
from rlcore.workflows.state import EpisodeState, PendingTurn


@dataclass(frozen=True)
class Reply:
    """One turn of the model, as `Episode.generate` returns it."""

    text: str  # what the model wrote, with any stop string but without the final stop token
    finish_reason: str  # `stop`, or `length` if the turn was cut off
    turn: int  # the turn's number in the episode, counted from 0
    _read_calls: Callable[[], list[ToolCall]] = field(repr=False, compare=False)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The well-formed tool calls in the text. Calls inside the model's thinking are skipped."""
        return self._read_calls()


class Episode:
    """One run of a workflow on one row. rlcore creates it, and passes it to your workflow.

    Only the tokens that the model writes are trained on, whether through `generate` or through `base_url`.
    """

    def __init__(self, state: EpisodeState, endpoint: EndpointConfig) -> None:
        self._state, self._access = state, Access(state, endpoint)
        self._conversation = conversation_of(state, state.history)
        self._is_writing = False
        self._last_reply: Reply | None = None
        self._results = self._results_before_reply = 0  # how many results of tools the workflow has added

    @cached_property
    def row(self) -> dict[str, Any]:
        """The row of the data. It is this episode's own copy."""
        self._state.has_read.add("row")
        return copy.deepcopy(self._state.task.row)

    @cached_property
    def answer(self) -> Any:
        """The row's reference answer."""
        return copy.deepcopy(self._state.task.answer)

    @property
    def prompt(self) -> str:
        """The text of the last user message in the row's prompt."""
        return question_of(self._state.task.messages)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the chat so far."""
        return copy.deepcopy(self._conversation.finished_messages)

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools that the model is shown."""
        return copy.deepcopy(self._conversation.task.tools)

    @property
    def seed(self) -> int:
        """A seed for your environment. All samples of a group get the same one, also after a resume."""
        self._state.has_read.add("seed")
        return self._state.seed

    @property
    def base_url(self) -> str:
        """The address for an OpenAI or Anthropic client. Each call with `api_key` is a turn of this episode."""
        return self._access.address.base_url

    @property
    def api_key(self) -> str:
        """The key for that client. It is valid until the episode ends."""
        return self._access.address.api_key

    @property
    def turns_left(self) -> int:
        """How many of the `workflow.max_turns` turns remain."""
        return self._state.turns_left

    def generate(self, *, max_new_tokens: int | None = None, stop: str | Sequence[str] | None = None) -> Any:
        """Have the model write one turn. In a plain `def` this returns the `Reply`; in an `async def`, await it.

        `max_new_tokens` can lower `rollout.max_new_tokens` for this turn, and `stop` replaces `rollout.stop`.
        """
        sampling = self._state.sampling_for(self._conversation.task.tools, max_new_tokens, stop)
        if self._state.blocks:
            with self._writing(sampling) as turn:
                return self._add_turn(turn.wait())

        async def generate() -> Reply:
            with self._writing(sampling) as turn:
                return self._add_turn(await turn.result())

        return generate()

    def add_message(self, role: str, content: str, **fields: Any) -> None:
        """End the model's turn, and add a message in the chat template's format."""
        self._check_is_free()
        message = {"role": role, "content": _text(content), **fields}
        if role == "tool":  # some templates write which call a result answers
            if (call := self._next_unanswered_call()) and call.id:
                message = {"name": _text(call.name), "tool_call_id": call.id} | message
            self._results += 1
        self._conversation.add_message(message)

    def add_tool_result(self, call: ToolCall, result: str) -> None:
        """Add the result of a tool call, in the form that the model expects."""
        self._check_is_free()
        call = replace(call, name=_text(call.name))
        self._conversation.add_result(self._state.tool_format.result_message(call, _text(result), self._results))
        self._results += 1

    def add_text(self, text: str) -> None:
        """Append raw text to the model's own turn. If the model has ended that turn, the text begins its next one.

        Unlike in `add_message`, special tokens in the text are encoded as special tokens.
        """
        self._check_is_free()
        self._conversation.add_text(_text(text))

    def reward_turn(self, reward: float, turn: int | None = None) -> None:
        """Add to the reward of the turn with that number.

        By default that is the last turn from this branch's `generate`, or the episode's last turn if there is none.
        """
        last = self._last_reply.turn if self._last_reply else len(self._state.tree.turns) - 1
        self._state.reward_turn(last if turn is None else turn, reward)

    def branch(self, messages: Sequence[Message] | None = None, tools: Sequence[Any] | None = None) -> "Episode":
        """Return a copy of the chat, which you can continue independently.

        All branches together are one sample. They share one reward and `workflow.max_turns`.

        :param messages: a history in place of the chat so far, such as a compacted one or a sub-agent's. The model's
            earlier replies among these messages keep their token ids.
        :param tools: functions or JSON schemas, in place of this chat's tools.
        """
        self._check_is_free()
        own, conversation = copy.copy(self), self._conversation
        if messages is None and tools is None:
            own._conversation = conversation.copy()
            return own
        chat = _checked(conversation.finished_messages if messages is None else messages)
        schemas = conversation.task.tools if tools is None else list(map(schema_of, tools))
        if schemas != conversation.task.tools:
            chat = without_instructions(chat, self._state.tool_format.instructions(conversation.task.tools))
        own._conversation, own._last_reply = conversation.with_chat(chat, schemas), None
        return own

    def _check_is_free(self) -> None:
        self._state.check_is_running()
        if self._is_writing:
            raise RuntimeError("the model is still writing; wait for its turn first")

    @contextmanager
    def _writing(self, sampling: Sampling) -> Iterator[PendingTurn]:
        self._check_is_free()
        if not has_question(self._conversation.messages):
            raise ValueError("the model has nothing to reply to; if the row has no prompt, call add_message first")
        self._is_writing = True
        try:
            self._conversation.open_reply()
            yield self._state.begin_turn(self._conversation, self._conversation.ids, sampling)
        finally:
            self._is_writing = False

    def _add_turn(self, turn: Turn) -> Reply:
        # The turn may go on with a thought that an earlier one has opened.
        was_thinking, tools = self._conversation.is_thinking, self._conversation.task.tools
        text = self._conversation.add_turn(turn)
        calls = partial(self._state.tool_format.calls_in, thoughts.OPEN * was_thinking + text, tools, self._results)
        self._last_reply, self._results_before_reply = (
            Reply(text, turn.drawn.finish_reason, turn.number, calls),
            self._results,
        )
        return self._last_reply

    def _next_unanswered_call(self) -> ToolCall | None:
        """Of the last reply, if its calls are answered in their order."""
        calls = self._last_reply.tool_calls if self._last_reply and self._state.tool_format.syntax else []
        return next(iter(calls[self._results - self._results_before_reply :]), None)


def conversation_of(state: EpisodeState, history: History | None = None) -> Conversation:
    """The task's own chat, before its first turn."""
    parts = state.task, state.chat_format, state.sampling.stop_ids, state.reply_prefix
    return Conversation(*parts, history, state.renders_each_turn)


def begin_only_turn(state: EpisodeState) -> Callable[[], Awaitable[None]]:
    """For a workflow of one turn. It submits the request at once, and returns the function that waits for it."""
    conversation = conversation_of(state)
    conversation.open_reply()
    turn = state.begin_turn(conversation, conversation.ids, state.sampling_for(state.task.tools))

    async def wait() -> None:
        conversation.add_turn(await turn.result())

    return wait


def _checked(messages: Sequence[Message]) -> list[Message]:
    if not messages or not all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in messages):
        raise TypeError(f"messages must be a list of dicts with a role and content, not {messages!r:.80}")
    return [copy.deepcopy(each) | {"content": _text(each.get("content") or "")} for each in messages]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"an observation must be text, not {value!r:.80}; use str() or json.dumps()")
    return value.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair
