"""A row: finding its columns, and reading a column's chat, in any of the usual layouts, as a list of messages."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.chat.format import Message
from rlcore.chat.thoughts import THOUGHT_FIELDS
from rlcore.core.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its file and line, for messages
ABSENT: Any = object()
TITLE_ADVICE = "if that is a title above the header, remove it"
ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "ground_truth", "solution")  # verl's and TRL's names too
CHAT_COLUMNS = ("messages", "conversations")
REPLY_COLUMNS = ("response", "completion", "output")  # TRL's and Alpaca's names too
INSTRUCTION = "instruction"  # Alpaca's prompt
INPUT_COLUMNS = ("input", "context")  # Alpaca's and Dolly's, beside an instruction
SYSTEM_COLUMNS = ("system", "system_prompt")
TEMPLATE_COLUMNS = ("tools", "functions", "chat_template_kwargs")  # they become arguments of the chat template
PROMPT_COLUMNS = (INSTRUCTION, *SYSTEM_COLUMNS, *INPUT_COLUMNS, "history", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Source:
    """Rows that are yet to be read. If they depend only on `files` and `settings`, they can be cached."""

    rows: Rows
    files: Sequence[Path] = ()  # empty for a loader or a database
    settings: object = None


def numbered(rows: Iterable[Row], name: str) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))


def lookup(row: Row, name: str) -> Any:
    """The value of a column, or `ABSENT`. Dots reach into dicts, and numbers into lists."""
    if name in row:
        return row[name]
    value: Any = row
    for part in name.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.removeprefix("-").isdecimal() and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        else:
            return ABSENT
    return value


def column(row: Row, name: str, key: str, where: str) -> Any:
    if (value := lookup(row, name)) is ABSENT:
        raise missing_column(row, name, key, where)
    return value


def missing_column(row: Row, name: str, key: str, where: str) -> UserError:
    names = column_names(row)
    if alike := spelled_otherwise(row, name):
        return UserError(f"{where} has no column {name!r}, but has {alike!r}; rename it, or set {key} to that")
    listed = ", ".join(f"{each!r:.60}" for each in names[:30]) + (", ..." if len(names) > 30 else "")
    title = f"; {TITLE_ADVICE}" if len(names) == 1 and " " in listed else ""
    return UserError(f"{where} has no column {name!r}; set {key} to one of: {listed or '(none)'}{title}")


def spelled_otherwise(row: Row, name: str) -> str | None:
    """The row's column that differs from `name` only in case or surrounding spaces."""
    return next((each for each in column_names(row) if each.strip().casefold() == name.casefold()), None)


def column_names(row: Row, prefix: str = "") -> list[str]:
    names = []
    for name, value in row.items():
        is_block = isinstance(value, dict) and value and prefix.count(".") < 2
        names += column_names(value, f"{prefix}{name}.") if is_block else [f"{prefix}{name}"]
    return names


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
    """A column's value as messages, or None if it is plain text."""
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
        raise UserError(
            f"{where}: a reply has a mask, which could mean either to train on the turn or to skip it; to skip a "
            'turn, give its message "weight": 0 instead'
        )
    marks = {name: reply[name] for name in _LOSS_MARKS if name in reply}
    odd = [name for name, value in marks.items() if value not in (0, 1)] + [*filter(reply.get, _MARKS_OF_PARTS)]
    if odd:
        raise UserError(
            f"{where}: a reply has {odd[0]}={reply[odd[0]]!r:.60}, but a turn is learned whole or not at all; give "
            'the message a "weight" of 1 or 0'
        )
    return all(value != _LOSS_MARKS[name] for name, value in marks.items())


def _spells_messages(text: str) -> bool:
    """Whether it is a chat whose messages begin with other fields, such as a name."""
    value = decoded(text) if _LIST_OF_DICTS.match(text) else None
    return isinstance(value, list) and all(
        isinstance(each, dict) and {"role", "content"} <= set(each) for each in value
    )


def decoded_chat(text: str, name: str, where: str) -> Any:
    """Decodes a text that looks like a chat, and refuses one that only looks so."""
    if (value := decoded(text)) is None:
        raise UserError(f"{where}: {name} looks like a chat, but is not JSON; save the rows as JSON Lines")
    return value


def decoded(text: str) -> Any:
    """The value of JSON text, or of a Python literal, which is how pandas writes a list into a table. Else None."""
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return decode(text)
    return None


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f"{given!r:.60} is not a message")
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
    if (calls or legacy_call) and (calls := _calls(calls or legacy_call)):
        message["tool_calls"] = calls
    for name in THOUGHT_FIELDS:
        if name in message and not isinstance(message[name], str):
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
            raise ValueError(f"the call of {function['name']} has the field `parameters`; rename it to `arguments`")
    return [{name: value for name, value in call.items() if value is not None} for call in calls]
