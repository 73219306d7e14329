"""The token ids of messages that a workflow adds. A special token in one stays text: it cannot end its own turn."""

import re
import secrets
from typing import Any

import numpy as np

from rlcore.core.trajectory import TokenIds
from rlcore.tasks.chat import ChatFormat, Message, opened_thought


class NewMessages:
    def __init__(self, messages: list[Message], chat: ChatFormat, template_args: dict[str, Any]) -> None:
        self._chat, self._args, self._mark, self._quoted = (
            chat,
            template_args,
            f"rlcore{secrets.token_hex(8)}",
            list[str](),
        )
        self._messages = [each | {"content": chat.special_token.sub(self._hide, each["content"])} for each in messages]

    def with_prompt(self, prompt: list[Message], reply_prefix: str) -> TokenIds:
        """A whole prompt that ends with them."""
        first, *rest = self._pieces(self._chat.render([*prompt, *self._messages], **self._args) + reply_prefix)
        return np.concatenate([*self._chat.encode([first]), self._encode(["", *rest])])

    def after_reply(self, earlier: list[Message], has_ended: bool) -> tuple[TokenIds, str]:
        """What the template writes between the reply that ends `earlier` and the next; and a thought that it opens.

        Nothing before that is taken from it, so it may rewrite earlier turns as it likes.
        """
        reply = earlier[-1] | {"content": f"{self._mark}."}
        _, found, text = self._chat.render([*earlier[:-1], reply, *self._messages], **self._args).partition(
            reply["content"]
        )
        if not found:
            raise ValueError("the chat template leaves earlier replies out, so only add_text can go on from one")
        if has_ended:  # the model has written that token itself
            text = re.sub(rf"\A\s*(?:{self._chat.any_stop})", "", text)
        return self._encode(self._pieces(text)), opened_thought(text) * self._chat.has_template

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
