"""An agent's calls of the model, each with a whole chat. This knows neither HTTP nor any client's types."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from rlcore.chat import thoughts
from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import Message
from rlcore.chat.history import BadChat, Context, is_prefill
from rlcore.chat.own_replies import OwnReply
from rlcore.chat.pieces import Piece, cut, pieces_of, text_of
from rlcore.chat.reply_parts import ReplyParts
from rlcore.chat.tool_format import call_id, calling, is_usual_id
from rlcore.core.token_tree import Turn
from rlcore.workflows.state import EpisodeState, Opening, PendingTurn

__all__ = ["BadChat", "Calls", "ChatAnswer", "ChatCall", "PendingAnswer"]


@dataclass(frozen=True)
class ChatCall:
    messages: list[Message]  # as transformers takes them; the model goes on with a last one of the assistant
    tools: list[dict[str, Any]] = field(default_factory=list)  # OpenAI's schemas
    max_new_tokens: int | None = None  # can only lower the recipe's
    stop: Sequence[str] = ()  # in addition to the recipe's
    template_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChatAnswer:
    turn: int
    content: str
    reasoning: str
    tool_calls: list[ToolCall]  # each with an id that is unique in the episode
    finish_reason: str  # "stop" or "length"
    stop_string: str | None  # the one of the call's that has ended the reply; it is not in the content
    prompt_tokens: int
    reply_tokens: int


@dataclass(frozen=True)
class PendingAnswer:
    turn: PendingTurn
    read: Callable[[Turn], ChatAnswer]  # gets the turn's result


@dataclass
class _CallChat:
    """What rewards read of a call."""

    opening: Opening
    finished_messages: list[Message]
    prompt_messages: int | None
    response: str = ""


class Calls:
    """The calls of one episode. Several may run at once."""

    def __init__(self, state: EpisodeState) -> None:
        self._state = state
        self._call_ids: set[str] = set()
        self._numbers = itertools.count()

    async def answer(self, call: ChatCall) -> ChatAnswer:
        """Cancelling this aborts the turn, which is then never trained on.

        Raises `BadChat`, `ContextFull` or `LimitReached`, and `CancelledError` once the episode is over.
        """
        pending = self.begin(call)
        return pending.read(await pending.turn.result())

    def begin(self, call: ChatCall) -> PendingAnswer:
        """The first half of `answer`, for a caller that decides later whether it wants the turn."""
        state = self._state
        state.check_is_running()
        try:
            usual = state.sampling_for(call.tools).stop_strings
            sampling = state.sampling_for(call.tools, call.max_new_tokens, (*usual, *call.stop))
        except ValueError as error:
            raise BadChat(str(error)) from None
        context = self._context(call)
        prompt = call.messages[:-1] if call.messages[-1]["role"] == "assistant" else call.messages
        chat = _CallChat(Opening(context.ids, len(context.ids), text_of(context.opening)), prompt, len(prompt))
        pending = state.begin_turn(chat, context.ids, sampling)
        return PendingAnswer(pending, lambda turn: self._read(call, context, turn, chat, usual))

    def count_tokens(self, call: ChatCall) -> int:
        """Of the context that `answer` would give the model."""
        return len(self._context(call).ids)

    def _context(self, call: ChatCall) -> Context:
        state = self._state
        if call.tools and state.tool_format.is_native and not state.tool_format.syntax:
            raise BadChat("this model's chat template writes tool calls in a form that rlcore cannot read")
        if reserved := sorted(call.template_args.keys() & state.chat_format.reserved_args):
            raise BadChat(f"{reserved[0]} is a reserved name, so a call cannot pass it to the chat template")
        return state.history.context(call.messages, call.tools, state.template_args | call.template_args)

    def _read(self, call: ChatCall, context: Context, turn: Turn, chat: _CallChat, usual: Sequence[str]) -> ChatAnswer:
        """Splits the reply for the agent, and remembers it in each form in which the agent may send it back."""
        drawn, end = pieces_of(turn, self._state.sampling.stop_ids, self._state.chat_format)
        whole = OwnReply([*context.opening, drawn], end, context.setting)
        opened, length = len(chat.opening.text), len(whole.text)
        places = [(opened + at, stop) for stop in (*call.stop, *usual) if (at := turn.text.find(stop)) >= 0]
        stop_at, stop = min(places, key=lambda place: place[0] + len(place[1]), default=(length, ""))
        forms, sent = [whole], whole
        if stop and stop_at >= whole.parts.calls_end:  # or else it is a part of a call
            forms += [self._part(whole, 0, stop_at + len(stop)), self._part(whole, 0, stop_at)]
            sent = forms[-1] if stop in call.stop else whole
        calls = [replace(each, id=self._new_id(each.id)) for each in sent.parts.calls]
        chat.response = whole.text
        chat.finished_messages = [*chat.finished_messages, _message(sent.parts, calls)]
        content, reasoning = sent.parts.content, sent.parts.reasoning
        if is_prefill(call.messages[-1]):  # the agent gets only what is new
            given = OwnReply(context.opening, None, context.setting).parts
            content, reasoning = _after(given.content, content), _after(given.reasoning, reasoning)
            reasoning = reasoning.lstrip() if chat.opening.text[-1:].isspace() else reasoning
            if context.opening[-1].ids is None:  # the agent's own words are no response
                chat.response = thoughts.OPEN * thoughts.is_open(chat.opening.text) + turn.text
            forms.insert(0, self._part(sent, opened, len(sent.text)))
        for form in sorted(forms, key=lambda form: form is sent):  # among equals, the last one added counts
            if len(form.parts.calls) == len(calls):
                form.call_ids.extend(str(each.id) for each in calls)
            self._state.history.replies.add(form)
        tokens = len(context.ids), len(turn.drawn.ids)
        stop_string = stop if stop in call.stop else None
        return ChatAnswer(turn.number, content, reasoning, calls, turn.drawn.finish_reason, stop_string, *tokens)

    def _part(self, reply: OwnReply, start: int, end: int) -> OwnReply:
        last: Piece | None = reply.end if end == len(reply.text) else None
        return OwnReply(cut(reply.pieces, start, end, self._state.chat_format), last, reply.setting)

    def _new_id(self, written: str | None) -> str:
        """The model's own, if it is new and every template would accept it."""
        own = written if is_usual_id(written) else None
        while not own or own in self._call_ids:
            own = call_id(next(self._numbers))
        self._call_ids.add(own)
        return own


def _after(given: str, text: str) -> str:
    return text.removeprefix(commonprefix([given, text]))  # noqa: RUF071 (these are no paths)


def _message(parts: ReplyParts, calls: list[ToolCall]) -> Message:
    message = (calling(calls) if calls else {"role": "assistant"}) | {"content": parts.content}
    return message | ({"reasoning_content": parts.reasoning} if parts.reasoning else {})
