"""The columns of a row, and the chats in them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError, first_line
from rlcore.tasks.chat import ChatFormat, Message

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its file and line, for messages
ABSENT: Any = object()
TITLE_ADVICE = "if that is a title above the header, remove it"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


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
    listed = ", ".join(f"{each!r:.60}" for each in names[:30]) + ", ..." * (len(names) > 30)
    title = f"; {TITLE_ADVICE}" * (len(names) == 1 and " " in listed)
    return UserError(f"{where} has no column {name!r}; set {key} to one of: {listed or '(none)'}{title}")


def spelled_otherwise(row: Row, name: str) -> str | None:
    return next((each for each in column_names(row) if each.strip().casefold() == name.casefold()), None)


def column_names(row: Row, prefix: str = "") -> list[str]:
    names = []
    for name, value in row.items():
        is_block = isinstance(value, dict) and value and prefix.count(".") < 2
        names += column_names(value, f"{prefix}{name}.") if is_block else [f"{prefix}{name}"]
    return names


def as_messages(value: Any, role: str, name: str, where: str, chat: ChatFormat) -> list[Message]:
    """The chat in the column `name`. Text is one message of `role`."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if value is None:
        raise UserError(f"{where}: {name} is empty")
    messages = [_plain(message) for message in value] if isinstance(value, list) else [None]
    if None in messages:
        raise UserError(f'{where}: {name} must be text, or a list of {{"role": text, "content": text}} messages')
    if not chat.has_template:
        raise UserError(f"{where}: {name} is a chat, but no chat template applies; use plain text")
    return [message for message in messages if message]


def checked_prompt(messages: list[Message], config: DataConfig, where: str) -> list[Message]:
    """With the recipe's system prompt and suffix."""
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise UserError(f"{where}: {config.prompt_key} is empty")
    if messages[-1]["role"] == "assistant":
        raise UserError(f"{where}: the prompt ends with the assistant's reply; leave that turn out")
    if config.prompt_suffix:
        messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + config.prompt_suffix}]
    if config.system_prompt is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": config.system_prompt}, *messages]
    return messages


def question_of(messages: list[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


@contextmanager
def rendering(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything
        raise UserError(f"{where}: the text cannot be rendered: {first_line(error)}") from None


def _plain(message: Any) -> Message | None:
    """With text as its content. None if it is no message."""
    if not isinstance(message, dict):
        return None
    # Arrow gives every message the fields of all, and a template may ask only whether one is there.
    message = {name: value for name, value in message.items() if value is not None}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    return message | {"content": content} if isinstance(content, str) and isinstance(message.get("role"), str) else None
