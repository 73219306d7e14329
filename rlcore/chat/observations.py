"""The token ids of messages that a workflow adds. A special token in one stays text: it cannot end its own turn."""

import re
import secrets
from functools import lru_cache
from typing import Any

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import ChatFormat, Message
from rlcore.chat.tool_format import calling
from rlcore.core.errors import UserError, first_line
from rlcore.core.trajectory import TokenIds

_REPLY = "rlcore-reply"


class NewMessages:
    def __init__(self, messages: list[Message], chat: ChatFormat, template_args: dict[str, Any]) -> None:
        self._chat, self._args = chat, template_args
        self._mark = f"rlcore{secrets.token_hex(8)}"  # no message can hold it by chance or by design
        self._quoted: list[str] = []
        self._messages = [{name: self._hidden(value) for name, value in each.items()} for each in messages]

    def with_prompt(self, prompt: list[Message], reply_prefix: str) -> tuple[TokenIds, str]:
        """A whole prompt that ends with them, and the text with which it begins the reply."""
        messages = [*prompt, *self._messages]
        text = self._render(messages)
        self._check_are_shown(messages, len(prompt), is_whole=True)
        opened = thoughts.opened_by(text) * self._chat.has_template
        prefix = thoughts.continuation(opened, reply_prefix)
        first, *rest = self._pieces(text + prefix)
        return np.concatenate([*self._chat.encode([first]), self._encode(["", *rest])]), opened + prefix

    def after_reply(self, prompt: list[Message], since: list[Message], stop_token: str | None) -> tuple[TokenIds, str]:
        """What the template writes between the reply that ends `since` and the next; and a thought that it opens.

        Nothing before that is taken from it, so it may rewrite earlier turns as it likes. `stop_token` is the one
        with which the model has ended the reply, if it has.
        """
        refusals = []
        for earlier in self._stand_ins(prompt, since):
            try:
                text = self._after(earlier)
                text = text if stop_token is None else self._without_end(text, stop_token)
                return self._encode(self._pieces(text)), thoughts.opened_by(text) * self._chat.has_template
            except UserError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _stand_ins(self, prompt: list[Message], since: list[Message]) -> list[list[Message]]:
        """Versions of the chat so far, in which marks stand for the replies. The most faithful comes first.

        A template may insist that a result follows a message with `tool_calls`, as Mistral's and GPT-OSS's do. Others
        ignore that field, or refuse what a model can write all the same, such as two calls or two replies in a row.
        """
        roles = self._chat.dialect.roles
        chat = [each | {"role": roles.get(each["role"], each["role"])} for each in [*since, *self._messages]]
        as_text, as_calls = [], []
        for at, message in enumerate(since):
            is_reply = message["role"] == "assistant" and not message.get("tool_calls")
            mark = f"{self._mark}." if at == len(since) - 1 else _REPLY
            as_text.append({"role": "assistant", "content": mark} if is_reply else message)
            calls = _calls_answered(chat, at + 1, mark) if is_reply else []
            as_calls.append(calling(calls) if calls else as_text[-1])
        versions = [as_calls, as_text, as_text[-1:]]
        return [[*prompt, *version] for at, version in enumerate(versions) if version not in versions[:at]]

    def _after(self, earlier: list[Message]) -> str:
        """The text from the end of the model's last words, which includes the token that ends its turn."""
        mark, messages = f"{self._mark}.", [*earlier, *self._messages]
        _, found, text = self._render(messages).rpartition(mark)
        if not found:
            raise UserError("the chat template leaves earlier replies out, so only add_text can go on from one")
        self._check_are_shown(messages, len(earlier), is_whole=False)
        if "tool_calls" not in earlier[-1]:
            return text
        # The mark is an argument, so the rest of the stand-in's call follows it. The model has written its own.
        finished = self._render(earlier, is_finished=True).rpartition(mark)[2]
        rest_of_call = finished.removesuffix(self._end_of(finished))
        if not text.startswith(rest_of_call):
            raise UserError("the chat template rewrites a tool call once its result follows")
        return text.removeprefix(rest_of_call)

    def _end_of(self, finished: str) -> str:
        """What ends a turn with calls: the same as ends any reply, or else a stop token such as <|call|>."""
        if finished.endswith(usual := _reply_end(self._chat)):
            return usual
        found = re.search(rf"(?:{self._chat.any_stop})\s*\Z", finished)
        return found[0] if found else ""

    def _without_end(self, text: str, stop_token: str) -> str:
        """A turn is ended once, even if the model has ended it with another token than the template would.

        GLM's template ends no turn: its models stop at the token that begins the next message, which must be the right
        one for that message.
        """
        found = re.match(rf"\s*({self._chat.any_stop}|{self._chat.special_token.pattern})", text)
        return text[found.end() :] if found and (found[1] == stop_token or _reply_end(self._chat).strip()) else text

    def _check_are_shown(self, messages: list[Message], first_new: int, is_whole: bool) -> None:
        """Templates skip roles that they do not know without a word, and may move a system message to the front.

        The model reads only what follows its last reply, unless the text `is_whole`: then nothing of it is read yet.
        """
        probe, checked = list(messages), {}
        for at, message in enumerate(messages):
            if at >= first_new or (is_whole and message["role"] != "assistant"):
                checked[mark := f"{self._mark}:{at}:"] = message
                calls = message.get("tool_calls") and not message["content"]
                probe[at] = calling([ToolCall(mark, {})]) if calls else message | {"content": mark}
        shown = self._render(probe).rpartition(f"{self._mark}.")[2] if checked else ""
        for mark, message in checked.items():
            if mark not in shown:
                advice = (
                    "use add_tool_result" if message["role"] == "tool" else "use a role that it shows, such as user"
                )
                raise UserError(
                    f"with the messages that the workflow has added, the chat template leaves out one with the role "
                    f"{message['role']!r}, so the model would never read it; {advice}"
                )

    def _render(self, messages: list[Message], is_finished: bool = False) -> str:
        try:
            return (self._chat.render_finished if is_finished else self._chat.render)(messages, **self._args)
        except Exception as error:  # a template can raise anything
            roles = ", ".join(str(message["role"]) for message in self._messages)
            raise UserError(f"the chat template refuses the added messages ({roles}): {first_line(error)}") from None

    def _hidden(self, value: Any) -> Any:
        """Every field counts, since the name in a tool's result is the model's own text."""
        return self._chat.special_token.sub(self._hide, value) if isinstance(value, str) else value

    def _hide(self, token: re.Match[str]) -> str:
        self._quoted.append(token[0])
        return f"{self._mark}-{len(self._quoted) - 1}-"

    def _pieces(self, text: str) -> list[str]:
        """Text and the number of a hidden token, by turns."""
        return re.split(rf"{self._mark}-(\d+)-", text)

    def _encode(self, pieces: list[str]) -> TokenIds:
        encode = self._chat.encode_part
        ids = [
            encode(self._quoted[int(piece)], split_special_tokens=True) if at % 2 else encode(piece)
            for at, piece in enumerate(pieces)
        ]
        return np.concatenate(ids)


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
