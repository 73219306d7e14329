"""From a data block of the recipe to checked, tokenised tasks."""

from dataclasses import dataclass
from typing import Any

from rlcore.config.schema import DataConfig
from rlcore.core.errors import UserError
from rlcore.core.trajectory import TokenIds
from rlcore.tasks.chat import ChatFormat, Message
from rlcore.tasks.reward_function import AnswerNeed
from rlcore.tasks.rows import Row, as_messages, check_prompt_length, checked_prompt, column, read_rows, rendering


@dataclass(frozen=True)
class Task:
    where: str  # the file and line, for messages
    row: Row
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
        for where, row in read_rows(config.path, key):
            prompt = column(row, config.prompt_key, f"{key}.prompt_key", where)
            messages = checked_prompt(as_messages(prompt, "user", config.prompt_key, where, self.chat), config, where)
            answer = self._answer(row, config.answer_key, f"{key}.answer_key", where)
            with rendering(where):
                text = self.chat.render(messages) + prefix
                text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
            drafts.append((where, row, answer, messages, prefix, text))
        if config.answer_key != DataConfig.answer_key and not any(config.answer_key in row for _, row, *_ in drafts):
            column(drafts[0][1], config.answer_key, f"{key}.answer_key", drafts[0][0])  # it was set, so it is wanted
        tasks = []
        for start in range(0, len(drafts), 256):
            chunk = drafts[start : start + 256]
            for draft, ids in zip(chunk, self.chat.encode([draft[-1] for draft in chunk]), strict=True):
                tasks.append(Task(*draft, ids))
                self._check_tokens(tasks[-1], config, key)
        return tasks

    def _answer(self, row: Row, name: str, key: str, where: str) -> Any:
        if self.answer_need == "nothing":
            return row.get(name)
        answer = column(row, name, key, where)
        options = answer if isinstance(answer, list) and answer else [answer]
        if self.answer_need == "comparable" and not all(isinstance(option, str | int | float) for option in options):
            raise UserError(f"{where}: the reward needs {name} to be text, a number or a list of those")
        return answer

    def _check_tokens(self, task: Task, config: DataConfig, key: str) -> None:
        length = len(task.prompt_ids)
        check_prompt_length(length, config, key, task.where)
        if length + self.max_new_tokens > self.context:
            raise UserError(
                f"{task.where}: the prompt's {length} tokens plus rollout.max_new_tokens={self.max_new_tokens} "
                f"exceed the model's context of {self.context}; shorten one of them"
            )
        if task.prompt_ids.max() >= self.vocab:
            raise UserError(f"{task.where}: the prompt has token {task.prompt_ids.max()}, which the model lacks")
