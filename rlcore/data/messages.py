"""A column's chat, in any of the usual layouts, as the messages that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from rlcore.chat.format import Message
from rlcore.chat.thoughts import THOUGHT_FIELDS
from rlcore.core.errors import UserError

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant"),
    "human": "user",
}
_SPEAKER = r"""["'](?:role|from)["']\s*:\s*["'](?i:system|developer|user|human|assistant|gpt)["']"""
_LIST_OF_DICTS = re.compile(r"\s*\[\s*\{\s*")
_CHAT_AS_TEXT = re.compile(rf"""{_LIST_OF_DICTS.pattern}(?=["'](?:role|from|content|value)["']).*?{_SPEAKER}""", re.S)
_TEXT_PARTS = ("text", "input_text", "output_text")
# The fields by which trainers say whether a turn is learned, and the value that says no.
_WEIGHTS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_LOSS_MARKS = dict.fromkeys(_WEIGHTS, 0) | {"masked": 1}
_MARKS_OF_PARTS = ("train_detail", "training_detail")


def as_chat(value: Any, name: str, where: str) -> list[Message] | None:
    """None if the column holds plain text."""
    if isinstance(value, str):
        if not (_CHAT_AS_TEXT.match(value) or _spells_messages(value)):
            return None
        value = decoded_chat(value, name, where)
    if value is None:
        raise UserError(f"{where}: {name} is empty")
    try:
        return [_message(each) for each in (value if isinstance(value, list) else [value])]
    except ValueError as error:
        wanted = 'text, or a list of {"role": text, "content": text} messages'
        raise UserError(f"{where}: {name} must be {wanted}; {error}") from None


def is_learned(reply: Message, where: str) -> bool:
    """Whether the row leaves this turn of the assistant in the loss."""
    if "mask" in reply:
        raise UserError(f"{where}: a reply has a mask, which may mean either way; write weight 0 to leave a turn out")
    marks = {name: reply[name] for name in _LOSS_MARKS if name in reply}
    odd = [name for name, value in marks.items() if value not in (0, 1)] + [*filter(reply.get, _MARKS_OF_PARTS)]
    if odd:
        raise UserError(
            f"{where}: a reply has {odd[0]}={reply[odd[0]]!r:.60}, but a turn is learned whole or not at all"
        )
    return all(value != _LOSS_MARKS[name] for name, value in marks.items())


def _spells_messages(text: str) -> bool:
    """Whether it is a chat whose messages begin with other fields, such as a name."""
    value = decoded(text) if _LIST_OF_DICTS.match(text) else None
    return isinstance(value, list) and all(
        isinstance(each, dict) and {"role", "content"} <= set(each) for each in value
    )


def decoded_chat(text: str, name: str, where: str) -> Any:
    """For a text that looks like a chat."""
    if (value := decoded(text)) is None:
        raise UserError(f"{where}: {name} looks like a chat, but is not JSON; save the rows as JSON Lines")
    return value


def decoded(text: str) -> Any:
    """pandas writes a list into a table as Python spells it."""
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return decode(text)
    return None


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f"{given!r:.60} is no message")
    # Arrow gives every message the fields of all, and a template may ask only whether one is there.
    message = {name: value for name, value in given.items() if value is not None}
    if "role" not in message and "from" in message:  # ShareGPT
        speaker, value = message.pop("from"), message.pop("value", None)
        if speaker == "function_call":
            message |= {"role": "assistant", "tool_calls": value}
        else:
            message |= {"role": "tool" if speaker == "observation" else speaker, "content": value}
    if not isinstance(role := message.get("role"), str):
        raise ValueError("a message has no role")
    message["role"] = _ROLES.get(role.strip().lower(), role)
    legacy_call, calls = message.pop("function_call", None), message.pop("tool_calls", None)
    if calls := _calls(calls or legacy_call or []):
        message["tool_calls"] = calls
    for name in (name for name in THOUGHT_FIELDS if not isinstance(message.get(name, ""), str)):
        raise ValueError(f"a message's {name} is not text")
    return message | {"content": _content(message)}


def _content(message: Message) -> str:
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if message["role"] == "tool" and content is not None:
        return json.dumps(content, ensure_ascii=False, default=str)
    raise ValueError(f"the content of a message is {content!r:.60}")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and (part.get("type") or "text") in _TEXT_PARTS


def _calls(given: Any) -> list[dict[str, Any]]:
    calls = decoded(given) if isinstance(given, str) else given
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call has no name: {given!r:.60}")
        if "parameters" in function and "arguments" not in function:
            raise ValueError(f"the call of {function['name']} has parameters; name them arguments")
    return [{name: value for name, value in call.items() if value is not None} for call in calls]
