"""From a data block of the recipe to checked, tokenised tasks."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.config.schema import DataConfig
from rlcore.core.errors import UserError, first_line, suggest
from rlcore.core.trajectory import TokenIds
from rlcore.tasks import ages
from rlcore.tasks.chat import ChatFormat, Message
from rlcore.tasks.jsonl import read_jsonl
from rlcore.tasks.reward_function import AnswerNeed


@dataclass(frozen=True)
class Task:
    where: str  # the file and line, for messages
    row: dict[str, Any]
    answer: Any
    messages: list[Message]
    reply_prefix: str
    prompt: str  # exactly as the model gets it
    prompt_ids: TokenIds


@dataclass(frozen=True)
class TaskReader:
    chat: ChatFormat
    answer_need: AnswerNeed
    vocab: int  # the model's
    context: int
    max_new_tokens: int

    def read(self, config: DataConfig, key: str) -> list[Task]:
        """`key` is the block's name in the recipe, such as `data`."""
        prefix, drafts = config.reply_prefix or "", []
        for line, row in _rows(config.path, key):
            where = f"{config.path}, line {line}"
            messages = self._messages(_column(row, config.prompt_key, f"{key}.prompt_key", where), config, where)
            answer = self._answer(row, config.answer_key, f"{key}.answer_key", where)
            drafts.append((where, row, answer, messages, prefix, self._render(messages, prefix, where)))
        if not drafts:
            raise UserError(f"{key}.path={config.path} holds no rows")
        if config.answer_key != DataConfig.answer_key and not any(config.answer_key in row for _, row, *_ in drafts):
            _column(drafts[0][1], config.answer_key, f"{key}.answer_key", drafts[0][0])  # it was set, so it is wanted
        tasks = []
        for start in range(0, len(drafts), 256):
            chunk = drafts[start : start + 256]
            for draft, ids in zip(chunk, self.chat.encode([draft[-1] for draft in chunk]), strict=True):
                tasks.append(Task(*draft, ids))
                self._check_tokens(tasks[-1], config.max_prompt_tokens, key)
        return tasks

    def _messages(self, prompt: Any, config: DataConfig, where: str) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise UserError(
                f'{where}: {config.prompt_key} must be text, or a list of {{"role": text, "content": text}} messages'
            )
        if not any(message["content"].strip() for message in messages):
            raise UserError(f"{where}: {config.prompt_key} is empty")
        if not isinstance(prompt, str) and not self.chat.has_template:
            raise UserError(f"{where}: the prompt is a chat, but the model has no chat template; use plain text")
        if messages[-1]["role"] == "assistant":
            raise UserError(f"{where}: the prompt ends with the assistant's reply; leave that turn out")
        if config.system_prompt is not None and messages[0]["role"] != "system":
            return [{"role": "system", "content": config.system_prompt}, *messages]
        return messages

    def _answer(self, row: dict[str, Any], name: str, key: str, where: str) -> Any:
        if self.answer_need == "nothing":
            return row.get(name)
        answer = _column(row, name, key, where)
        options = answer if isinstance(answer, list) and answer else [answer]
        if self.answer_need == "comparable" and not all(isinstance(option, str | int | float) for option in options):
            raise UserError(f"{where}: the reward needs {name} to be text, a number or a list of those")
        return answer

    def _render(self, messages: list[Message], reply_prefix: str, where: str) -> str:
        try:
            text = self.chat.render(messages) + reply_prefix
            text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        except Exception as error:  # a template can raise anything
            raise UserError(f"{where}: the prompt cannot be rendered: {first_line(error)}") from None
        return text

    def _check_tokens(self, task: Task, limit: int | None, key: str) -> None:
        length = len(task.prompt_ids)
        if length == 0:
            raise UserError(f"{task.where}: the prompt has no tokens")
        if limit is not None and length > limit:
            raise UserError(
                f"{task.where}: the prompt has {length} tokens, over {key}.max_prompt_tokens={limit}; "
                "shorten it or raise the limit"
            )
        if length + self.max_new_tokens > self.context:
            raise UserError(
                f"{task.where}: the prompt's {length} tokens plus rollout.max_new_tokens={self.max_new_tokens} "
                f"exceed the model's context of {self.context}; shorten one of them"
            )
        if task.prompt_ids.max() >= self.vocab:
            raise UserError(f"{task.where}: the prompt has token {task.prompt_ids.max()}, which the model lacks")


def resolve_path(path: str) -> str:
    """The form of `data.path` that means the same from any working folder."""
    return path if path.startswith("builtin:") else str(Path(path).expanduser().absolute())


def _rows(path: str, key: str) -> Iterable[tuple[int, dict[str, Any]]]:
    if path in ages.SPLITS:
        yield from enumerate(ages.rows(path), start=1)
    elif path.startswith("builtin:"):
        raise UserError(f"{key}.path={path} is not a built-in task set; {suggest(path, ages.SPLITS)}")
    else:
        try:
            yield from read_jsonl(Path(path))
        except OSError as error:
            raise UserError(f"{key}.path={path} cannot be read: {error.strerror}") from None


def _column(row: dict[str, Any], name: str, key: str, where: str) -> Any:
    if name not in row:
        raise UserError(f"{where} has no column {name!r}; set {key} to one of: {', '.join(map(repr, row)) or '(none)'}")
    return row[name]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(name), str) for name in ("role", "content"))
