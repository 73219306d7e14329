"""From rows to checked, tokenised tasks."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.format import ChatFormat, Message
from rlcore.config.schema.tasks import DataConfig
from rlcore.config.sets import SetSpec
from rlcore.core.errors import UserError
from rlcore.core.trajectory import TokenIds
from rlcore.data.prompts import PromptReader, question_of, rendering
from rlcore.data.row_set import Entry, Faults, Overlong, check_prompt_length
from rlcore.data.rows import (
    ABSENT,
    ANSWER_COLUMNS,
    Row,
    column,
    column_names,
    lookup,
    missing_column,
    spelled_otherwise,
)
from rlcore.rewards.function import RequiredInputs

_NO_IDS = np.zeros(0, np.int32)


@dataclass(frozen=True)
class Task:
    where: str  # the file and line, for messages
    row: Row
    answer: Any
    source: str
    is_chat: bool  # in the row
    messages: list[Message]
    tools: list[dict[str, Any]]
    template_args: dict[str, Any]  # the row's own, and the tools if the template shows them
    reply_prefix: str  # with a think tag that the template has opened
    prompt: str  # exactly as the model gets it
    prompt_ids: TokenIds

    @property
    def reference(self) -> str:
        """Its first answer as text, or "" if it has none that is text or a number."""
        answer = self.answer[0] if isinstance(self.answer, list) and self.answer else self.answer
        return "" if is_blank(answer) or isinstance(answer, dict | list) else str(answer)


@dataclass
class TaskParser:
    """Implements `rlcore.data.row_set.Parser`."""

    spec: SetSpec
    chat: ChatFormat
    tools: list[dict[str, Any]]  # those of the workflow, like the instructions
    instructions: str
    needs: RequiredInputs
    vocab: int  # the model's
    context: int
    answer_key: str | None = None  # the first row that has an answer decides it
    blank_answers: Faults = field(default_factory=Faults)  # a user's reward may expect them
    _first: tuple[str, Row] | None = None
    _unseen: set[str] = field(init=False)  # columns that some row must have

    def __post_init__(self) -> None:
        named = {self.spec.data.answer_key, self.spec.data.source_key} - {DataConfig.answer_key, DataConfig.source_key}
        self._unseen = named | set(self.needs.columns)
        has_users_code = any(
            ":" in name for name in [self.spec.workflow.name, *(part.name for part in self.spec.reward)]
        )
        self.prompts = PromptReader(self.chat, self.spec.data, self.spec.key, has_users_code)

    def parse(self, rows: list[tuple[str, Row]]) -> Sequence[Entry[Task] | UserError]:
        self._first = self._first or rows[0]
        drafts = [self._draft(where, row) for where, row in rows]
        ids = iter(self.chat.encode([draft.prompt for draft in drafts if isinstance(draft, Task)]))
        return [self._entry(replace(each, prompt_ids=next(ids))) if isinstance(each, Task) else each for each in drafts]

    def finish(self) -> None:
        assert self._first
        (where, row), data = self._first, self.spec.data
        for name in sorted(self._unseen):
            for setting in (setting for setting in ("answer_key", "source_key") if getattr(data, setting) == name):
                raise missing_column(row, name, f"{self.spec.key}.{setting}", where)
            columns = ", ".join(map(repr, column_names(row)))
            raise UserError(f"the reward needs the column {name!r}, and no row has it; {where} has {columns}")

    def _draft(self, where: str, row: Row) -> Task | UserError:
        config = self.spec.data
        self._unseen -= {name for name in self._unseen if lookup(row, name) is not ABSENT}
        try:
            messages, is_chat = self.prompts.messages(row, where)
            prompt = self.prompts.complete(messages, row, where, self.tools, self.instructions)
            answer = self._answer(row, where)
            with rendering(where):
                text = self.chat.render(prompt.messages, **prompt.template_args)
                text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
            self.prompts.check_all_is_shown(prompt, where)
        except UserError as error:
            return error
        source = lookup(row, config.source_key)
        source = self.spec.name if source in (ABSENT, None, "") else str(source)
        opened = thoughts.opened_by(text) * self.chat.has_template
        prefix = thoughts.continuation(opened, config.reply_prefix or "")
        return Task(where, row, answer, source, is_chat, *prompt, opened + prefix, text + prefix, _NO_IDS)

    def _answer(self, row: Row, where: str) -> Any:
        key, named = f"{self.spec.key}.answer_key", self.spec.data.answer_key
        if self.answer_key is None:
            if lookup(row, named) is ABSENT and spelled_otherwise(row, named):
                raise missing_column(row, named, key, where)
            alpacas = ["output"] * ("instruction" in row)
            names = [*ANSWER_COLUMNS, *alpacas] if named == DataConfig.answer_key else [named]
            self.answer_key = next((name for name in names if lookup(row, name) is not ABSENT), None)
        name = self.answer_key or named
        if self.needs.answer == "nothing":
            return None if (answer := lookup(row, name)) is ABSENT else answer
        answer = column(row, name, key, where)
        if self.needs.answer == "comparable":
            options = answer if isinstance(answer, list) else [answer]
            if not options or any(map(is_blank, options)):
                raise UserError(f"{where}: {name} is empty, and the reward needs it")
            if any(isinstance(option, dict | list | bytes) for option in options):
                raise UserError(f"{where}: the reward needs {name} to be text, a number or a list of those")
        elif is_blank(answer):
            self.blank_answers.add(where)
        return answer

    def _entry(self, task: Task) -> Entry[Task] | UserError:
        length, room, ids = len(task.prompt_ids), self.spec.sampling.max_new_tokens, task.prompt_ids.tobytes()
        try:
            check_prompt_length(length, self.spec.data, self.spec.key, task.where)
        except UserError as error:
            return error
        if length + room > self.context:
            limit = f"max_new_tokens={room}" if self.spec.is_held_out else f"rollout.max_new_tokens={room}"
            sizes = f"the prompt's {length} tokens plus {limit} exceed the model's context of {self.context}"
            return Overlong(f"{task.where}: {sizes}", length)
        if task.prompt_ids.max() >= self.vocab:
            return UserError(f"{task.where}: the prompt has token {task.prompt_ids.max()}, which the model lacks")
        identity = ids + str(task.answer).encode(errors="replace")
        return Entry(task, length, question_of(task.messages), identity, _canonical(task.row) + ids)


def is_blank(answer: Any) -> bool:
    return answer is None or (isinstance(answer, float) and math.isnan(answer)) or not str(answer).strip()


def _canonical(row: Row) -> bytes:
    try:
        return json.dumps(row, sort_keys=True, default=str).encode()
    except (TypeError, ValueError):  # a loader's keys need be neither text nor comparable
        return ascii(row).encode()
