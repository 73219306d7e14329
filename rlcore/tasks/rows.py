"""The rows of a data block, and the chats in their columns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlcore.config.schema import DataConfig
from rlcore.core.errors import UserError, first_line, suggest
from rlcore.tasks import ages
from rlcore.tasks.chat import ChatFormat, Message
from rlcore.tasks.jsonl import read_jsonl

Row = dict[str, Any]


def resolve_path(path: str) -> str:
    """The form of `data.path` that means the same from any working folder."""
    return path if path.startswith("builtin:") else str(Path(path).expanduser().absolute())


def read_rows(path: str, key: str) -> Iterator[tuple[str, Row]]:
    """Each row with its file and line, for messages. `key` is the block's name in the recipe, such as `data`."""
    line = None
    for line, row in _numbered_rows(path, key):
        yield f"{path}, line {line}", row
    if line is None:
        raise UserError(f"{key}.path={path} holds no rows")


def column(row: Row, name: str, key: str, where: str) -> Any:
    if name not in row:
        raise UserError(f"{where} has no column {name!r}; set {key} to one of: {', '.join(map(repr, row)) or '(none)'}")
    return row[name]


def as_messages(value: Any, role: str, name: str, where: str, chat: ChatFormat) -> list[Message]:
    """The chat in the column `name`. Text is one message of `role`."""
    messages = [{"role": role, "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise UserError(f'{where}: {name} must be text, or a list of {{"role": text, "content": text}} messages')
    if not isinstance(value, str) and not chat.has_template:
        raise UserError(f"{where}: {name} is a chat, but the model has no chat template; use plain text")
    return messages


def checked_prompt(messages: list[Message], config: DataConfig, where: str) -> list[Message]:
    """With the recipe's system prompt."""
    if not any(message["content"].strip() for message in messages):
        raise UserError(f"{where}: {config.prompt_key} is empty")
    if messages[-1]["role"] == "assistant":
        raise UserError(f"{where}: the prompt ends with the assistant's reply; leave that turn out")
    if config.system_prompt is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": config.system_prompt}, *messages]
    return messages


@contextmanager
def rendering(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything
        raise UserError(f"{where}: the text cannot be rendered: {first_line(error)}") from None


def check_prompt_length(length: int, config: DataConfig, key: str, where: str) -> None:
    if length == 0:
        raise UserError(f"{where}: the prompt has no tokens")
    if config.max_prompt_tokens is not None and length > config.max_prompt_tokens:
        raise UserError(
            f"{where}: the prompt has {length} tokens, over {key}.max_prompt_tokens={config.max_prompt_tokens}; "
            "shorten it or raise the limit"
        )


def _numbered_rows(path: str, key: str) -> Iterable[tuple[int, Row]]:
    if path in ages.SPLITS:
        yield from enumerate(ages.rows(path), start=1)
    elif path.startswith("builtin:"):
        raise UserError(f"{key}.path={path} is not a built-in task set; {suggest(path, ages.SPLITS)}")
    else:
        try:
            yield from read_jsonl(Path(path))
        except OSError as error:
            raise UserError(f"{key}.path={path} cannot be read: {error.strerror}") from None


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))
