"""The token ids of the messages that a workflow adds to an episode, such as tools' results.

A special token inside such a message is encoded as ordinary text, so a tool's output cannot end its own turn. To that
end each one is replaced by a unique mark before the template runs. Marks also stand in for the model's replies, to find
where the new text begins.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import ChatFormat, Message
from rlcore.chat.pieces import MARK, Piece, hide, revealed
from rlcore.chat.tool_format import calling
from rlcore.core.errors import UserError, first_line
from rlcore.core.trajectory import TokenIds

_REPLY = "rlcore-reply"


class NewMessages:
    def __init__(self, messages: list[Message], chat: ChatFormat, template_args: dict[str, Any]) -> None:
        self._chat, self._args = chat, template_args
        self._messages = hide(messages, chat)

    def with_prompt(self, prompt: list[Message], reply_prefix: str) -> tuple[TokenIds, str]:
        """The ids of `prompt` followed by the new messages, and the text with which that begins the reply."""
        messages = [*prompt, *self._messages]
        text = self._render(messages)
        self._check_are_shown(messages, len(prompt), is_whole=True)
        opened = self._chat.opened_thought(text)
        prefix = thoughts.continuation(opened, reply_prefix)
        first, *rest = revealed(text + prefix, self._chat)
        return np.concatenate([*self._chat.encode([first.text]), self._encode(rest)]), opened + prefix

    def after_reply(self, prompt: list[Message], since: list[Message], stop_token: str | None) -> tuple[TokenIds, str]:
        """The ids from the end of the last reply to the start of the next, and any think tag that they end with.

        `since` are the messages after the prompt, up to that reply. Only the text after it is used, so the template
        may rewrite earlier turns. `stop_token` is the token with which the model has ended the reply, if it has.
        """
        refusals = []
        for earlier in self._histories_to_try(prompt, since):
            try:
                text = self._after(earlier)
                text = text if stop_token is None else self._without_end(text, stop_token)
                return self._encode(revealed(text, self._chat)), self._chat.opened_thought(text)
            except UserError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _histories_to_try(self, prompt: list[Message], since: list[Message]) -> list[list[Message]]:
        """Versions of the chat so far, with marks for the replies. The one closest to the real chat comes first.

        A template may insist that a result follows a message with `tool_calls`, as Mistral's and GPT-OSS's do. Others
        ignore that field, or refuse what a model can write all the same, such as two calls or two replies in a row.
        """
        roles = self._chat.dialect.roles
        chat = [each | {"role": roles.get(each["role"], each["role"])} for each in [*since, *self._messages]]
        as_text, as_calls = [], []
        for at, message in enumerate(since):
            is_reply = message["role"] == "assistant" and not message.get("tool_calls")
            mark = f"{MARK}." if at == len(since) - 1 else _REPLY
            as_text.append({"role": "assistant", "content": mark} if is_reply else message)
            calls = _calls_answered(chat, at + 1, mark) if is_reply else []
            as_calls.append(calling(calls) if calls else as_text[-1])
        versions = [as_calls, as_text, as_text[-1:]]
        return [[*prompt, *version] for at, version in enumerate(versions) if version not in versions[:at]]

    def _after(self, earlier: list[Message]) -> str:
        """The text from the end of the model's last words, which includes the token that ends its turn."""
        mark, messages = f"{MARK}.", [*earlier, *self._messages]
        _, found, text = self._render(messages).rpartition(mark)
        if not found:
            raise UserError(
                "the chat template leaves earlier replies out, so add_message cannot continue the chat; use add_text"
            )
        self._check_are_shown(messages, len(earlier), is_whole=False)
        if "tool_calls" not in earlier[-1]:
            return text
        # The mark is an argument, so the end of the made-up call follows it. The model has written its own end.
        finished = self._render(earlier, is_finished=True).rpartition(mark)[2]
        rest_of_call = finished.removesuffix(self._end_of(finished))
        if not text.startswith(rest_of_call):
            raise UserError(
                "the chat template rewrites a tool call once its result follows, so the result cannot be appended to "
                "the model's own tokens"
            )
        return text.removeprefix(rest_of_call)

    def _end_of(self, finished: str) -> str:
        """What ends a turn with calls: the same as ends any reply, or else a stop token such as <|call|>."""
        if finished.endswith(usual := _reply_end(self._chat)):
            return usual
        found = re.search(rf"(?:{self._chat.any_stop})\s*\Z", finished)
        return found[0] if found else ""

    def _without_end(self, text: str, stop_token: str) -> str:
        """Removes the template's end-of-turn token, since the model has ended the turn, perhaps with another token.

        GLM's template ends no turn: its models stop at the token that begins the next message, which must be the right
        one for that message.
        """
        found = re.match(rf"\s*({self._chat.any_stop}|{self._chat.special_token.pattern})", text)
        return text[found.end() :] if found and (found[1] == stop_token or _reply_end(self._chat).strip()) else text

    def _check_are_shown(self, messages: list[Message], first_new: int, is_whole: bool) -> None:
        """Refuses messages that the model would not see: templates skip unknown roles, and move system messages.

        If `is_whole`, the entire text goes to the model. Otherwise only the part after its last reply does.
        """
        probe, checked = list(messages), {}
        for at, message in enumerate(messages):
            if at >= first_new or (is_whole and message["role"] != "assistant"):
                checked[mark := f"{MARK}:{at}:"] = message
                calls = message.get("tool_calls") and not message["content"]
                probe[at] = calling([ToolCall(mark, {})]) if calls else message | {"content": mark}
        shown = self._render(probe).rpartition(f"{MARK}.")[2] if checked else ""
        for mark, message in checked.items():
            if mark not in shown:
                advice = (
                    "use add_tool_result"
                    if message["role"] == "tool"
                    else "use a role that the template shows, such as user"
                )
                raise UserError(
                    "the workflow has added messages, but the chat template leaves out one with the role "
                    f"{message['role']!r}, so the model would never read it; {advice}"
                )

    def _render(self, messages: list[Message], is_finished: bool = False) -> str:
        try:
            return (self._chat.render_finished if is_finished else self._chat.render)(messages, **self._args)
        except Exception as error:  # a template can raise anything
            roles = ", ".join(str(message["role"]) for message in self._messages)
            raise UserError(f"the chat template refuses the added messages ({roles}): {first_line(error)}") from None

    def _encode(self, pieces: list[Piece]) -> TokenIds:
        ids = [self._chat.encode_part(text) if ids is None else ids for text, ids in pieces]
        return np.concatenate([np.empty(0, np.int32), *ids])


def _calls_answered(chat: list[Message], start: int, mark: str) -> list[ToolCall]:
    """One call for each of the results that begin at `start`, with the mark as its argument."""
    calls = []
    while start < len(chat) and (result := chat[start])["role"] == "tool":
        calls.append(ToolCall(result.get("name", "tool"), {"x": mark}, result.get("tool_call_id")))
        start += 1
    return calls


@lru_cache(maxsize=64)
def _reply_end(chat: ChatFormat) -> str:
    """What the template writes after a plain reply that ends the chat."""
    exchange = [{"role": "user", "content": "question"}, {"role": "assistant", "content": _REPLY}]
    return chat.render_finished(exchange).partition(_REPLY)[2]
