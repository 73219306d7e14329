"""From rows to checked, tokenised tasks."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.format import ChatFormat, Message
from rlcore.config.schema.tasks import DataConfig
from rlcore.config.sets import COMMAND, SetSpec
from rlcore.core.errors import UserError
from rlcore.core.trajectory import TokenIds
from rlcore.data.parser import Entry, Findings, Overlong, check_prompt_length, for_each
from rlcore.data.prompts import Prompt, PromptReader, has_question, not_renderable, question_of
from rlcore.data.rows import (
    ABSENT,
    ANSWER_COLUMNS,
    TEMPLATE_COLUMNS,
    Row,
    column_names,
    lookup,
    missing_column,
    spelled_otherwise,
)
from rlcore.rewards.function import RequiredInputs

_CANONICAL_JSON = json.JSONEncoder(sort_keys=True, default=str)


@dataclass(frozen=True)
class Task:
    """A prompt for the model to answer, and what its reward and workflow need of its row."""

    where: str  # the file and line, for messages
    row: Row
    answer: Any
    source: str  # the name by which an evaluation is split
    is_chat: bool  # the row holds messages, not plain text
    messages: list[Message]  # at most a system message, if the row has no prompt
    tools: list[dict[str, Any]]
    template_args: dict[str, Any]  # the row's own, and the tools if the template shows them
    reply_prefix: str  # the end of the prompt that counts as reply: the template's think tag, and data.reply_prefix
    prompt: str  # exactly as the model gets it
    prompt_ids: TokenIds

    @property
    def reference(self) -> str:
        """Its first answer as text, or "" if it has none that is text or a number."""
        answer = self.answer[0] if isinstance(self.answer, list) and self.answer else self.answer
        return "" if is_blank(answer) or isinstance(answer, dict | list) else str(answer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without the fields' names and NumPy's header, which take most of the default's time."""
        values = [getattr(self, name) for name in _PLAIN_FIELDS]
        return _unpickled_task, (values, self.prompt_ids.tobytes())


_PLAIN_FIELDS = [each.name for each in fields(Task)[:-1]]  # all but `prompt_ids`


def _unpickled_task(values: list[Any], ids: bytes) -> Task:
    values.append(np.frombuffer(ids, np.int32).copy())
    return Task(*values)


@dataclass
class _Draft:
    """A row on its way to becoming a task."""

    where: str
    row: Row
    answer: Any
    is_chat: bool
    prompt: Prompt
    text: str = ""
    is_stand_in: bool = False  # the model never gets this prompt


@dataclass
class TaskParser:
    """Implements `rlcore.data.parser.Parser`."""

    spec: SetSpec
    chat: ChatFormat
    tools: list[dict[str, Any]]  # the workflow's
    instructions: str  # the workflow's
    needs: RequiredInputs  # the reward's
    vocab: int  # the model's
    context: int
    findings: Findings = field(default_factory=Findings)

    def __post_init__(self) -> None:
        spec = self.spec
        # A set that is not scored need not have the answers' column, which `data` may name for the held-out sets.
        named = {spec.data.source_key, spec.data.answer_key} if spec.is_scored else {spec.data.source_key}
        named -= {DataConfig.answer_key, DataConfig.source_key}
        self.reads_answers = spec.is_scored or spec.has_own_workflow
        self._required = named | set(self.needs.columns)  # columns that at least one row must have
        has_users_code = spec.has_own_workflow or any(":" in part.name for part in spec.reward)
        self.prompts = PromptReader(self.chat, spec.data, spec.key, self.findings, has_users_code)

    @property
    def answer_key(self) -> str | None:
        """The column in which the rows have their answers."""
        return self.findings.answer_key

    def settings(self) -> object | None:
        if (chat := self.chat.settings()) is None:
            return None
        spec, workflow = self.spec, [self.tools, self.instructions, self.prompts.has_users_code]
        workflow += [spec.workflow.name == COMMAND]  # whose rows need no prompt
        answers = self.needs.answer if self.reads_answers else None
        sizes = [self.vocab, self.context, spec.sampling.max_new_tokens]
        return ["tasks", chat, spec.name, spec.is_held_out, workflow, answers, sorted(self._required), sizes]

    def parse(self, rows: Sequence[tuple[str, Row] | UserError]) -> list[Entry[Task] | UserError]:
        drafts = for_each(self._draft, rows)
        self._render_together([each for each in drafts if isinstance(each, _Draft)])
        drafts = for_each(self._rendered, drafts)
        return for_each(self._entry, for_each(self._tokenised, drafts))

    def finish(self, where: str, first_row: Row) -> None:
        if not (missing := self._required - self.findings.columns):
            return
        name = min(missing)
        for setting in ("answer_key", "source_key"):
            if getattr(self.spec.data, setting) == name:
                raise missing_column(first_row, name, f"{self.spec.key}.{setting}", where)
        columns = ", ".join(map(repr, column_names(first_row)))
        raise UserError(f"the reward needs the column {name!r}, and no row has it; {where} has {columns}")

    def _draft(self, located: tuple[str, Row]) -> _Draft:
        where, row = located
        for name in self._required - self.findings.columns:
            if lookup(row, name) is not ABSENT:
                self.findings.columns.add(name)
        if not self._has_prompt(row, where):
            return _Draft(where, row, self._answer(row, where), True, *self._stand_in, is_stand_in=True)
        if self.spec.workflow.name == COMMAND:
            return self._draft_for_a_program(row, where)
        messages, is_chat = self.prompts.messages(row, where)
        read_from = self.prompts.prompt_column(row)
        prompt = self.prompts.complete(messages, row, where, read_from, self.tools, self.instructions)
        return _Draft(where, row, self._answer(row, where), is_chat, prompt)

    def _draft_for_a_program(self, row: Row, where: str) -> _Draft:
        """Only the reward reads its prompt. The other columns are the program's, whatever they are called."""
        answer, name = self._answer(row, where), self.prompts.prompt_column(row)
        try:
            messages, is_chat = self.prompts.messages({name: row[name]} if name in row else row, where)
            prompt = self.prompts.complete(messages, {}, where, None, self.tools, self.instructions)
            text = self._rendered(_Draft(where, row, answer, is_chat, prompt, is_stand_in=True)).text
        except UserError:
            if not self.prompts.has_usual_key:  # the recipe has named the column
                raise
            return _Draft(where, row, answer, True, *self._stand_in, is_stand_in=True)
        return _Draft(where, row, answer, is_chat, prompt, text, is_stand_in=True)

    def _has_prompt(self, row: Row, where: str) -> bool:
        """A program gets the whole row, so it needs none. For a function, a missing column is more likely a mistake."""
        spec, name = self.spec, self.prompts.prompt_column(row)
        if not spec.data.prompt_key:
            return False
        if not spec.has_own_workflow or not self.prompts.has_usual_key or name in row:
            return True
        if spec.workflow.name == COMMAND:
            return False
        error = missing_column(row, name, f"{spec.key}.prompt_key", where)
        raise UserError(f"{error}; or set it to null, if the workflow writes the prompts")

    @cached_property
    def _stand_in(self) -> tuple[Prompt, str]:
        """For rows without a prompt: the chat up to a question, and the prompt of a group that has had no turn."""
        key, question = self.spec.key, [{"role": "user", "content": "?"}]
        prompt = self.prompts.complete(question, {}, key, None, self.tools, self.instructions)
        text = self._rendered(_Draft(key, {}, None, True, prompt)).text
        return prompt._replace(messages=prompt.messages[:-1]), text

    def _render_together(self, drafts: list[_Draft]) -> None:
        """A shortcut for the usual rows, which have no tools or template arguments of their own."""
        usual = [draft for draft in drafts if not draft.text and draft.row.keys().isdisjoint(TEMPLATE_COLUMNS)]
        if usual:
            with suppress(Exception):  # `_rendered` then tries each row alone, and names the bad ones
                texts = self.chat.render_all([each.prompt.messages for each in usual], **usual[0].prompt.template_args)
                for draft, text in zip(usual, texts, strict=True):
                    draft.text = text

    def _rendered(self, draft: _Draft) -> _Draft:
        try:
            draft.text = draft.text or self.chat.render(draft.prompt.messages, **draft.prompt.template_args)
            draft.text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        except Exception as error:  # a template can raise anything
            raise not_renderable(draft.where, error) from None
        if not draft.is_stand_in:
            self.prompts.check_all_is_shown(draft.prompt, draft.where)
        return draft

    def _tokenised(self, draft: _Draft) -> Task:
        config, where, row = self.spec.data, draft.where, draft.row
        opened = self.chat.opened_thought(draft.text)
        prefix = thoughts.continuation(opened, config.reply_prefix) if config.reply_prefix else ""
        (ids,) = self.chat.encode([text := draft.text + prefix])
        self._check_tokens(ids, where)
        source = lookup(row, config.source_key)
        source = self.spec.name if source in (ABSENT, None, "") else str(source)
        return Task(where, row, draft.answer, source, draft.is_chat, *draft.prompt, opened + prefix, text, ids)

    def _entry(self, task: Task) -> Entry[Task]:
        ids = task.prompt_ids.tobytes()
        row, question = _canonical(task.row), question_of(task.messages)
        identity = ids + str(task.answer).encode(errors="replace")
        if not has_question(task.messages):  # then only the whole row tells tasks apart
            identity, question = row, row.decode()
        lacks_answer = self.needs.answer == "anything" and is_blank(task.answer)
        return Entry(task, len(task.prompt_ids), question, identity, row + ids, lacks_answer)

    def _answer(self, row: Row, where: str) -> Any:
        if not self.reads_answers:
            return None
        key, named = f"{self.spec.key}.answer_key", self.spec.data.answer_key
        if self.findings.answer_key is None:
            if lookup(row, named) is ABSENT and spelled_otherwise(row, named):
                raise missing_column(row, named, key, where)
            usual = [*ANSWER_COLUMNS, "output"] if "instruction" in row else ANSWER_COLUMNS  # Alpaca's is `output`
            names = usual if named == DataConfig.answer_key else [named]
            self.findings.answer_key = next((name for name in names if lookup(row, name) is not ABSENT), None)
        name = self.findings.answer_key or named
        if self.needs.answer == "nothing":
            return None if (answer := lookup(row, name)) is ABSENT else answer
        if (answer := lookup(row, name)) is ABSENT:
            advice = "; or set reward.name=null, if the workflow gives the reward" * self.spec.has_own_workflow
            advice += "; or set eval.sets.NAME.path=FILE to evaluate on rows that have answers" * self.spec.is_held_out
            raise UserError(f"{missing_column(row, name, key, where)}{advice}")
        if self.needs.answer == "comparable":
            options = answer if isinstance(answer, list) else [answer]
            if not options or any(map(is_blank, options)):
                raise UserError(f"{where}: {name} is empty, and the reward needs it")
            if any(isinstance(option, (dict, list, bytes)) for option in options):
                raise UserError(f"{where}: the reward needs {name} to be text, a number or a list of those")
        return answer

    def _check_tokens(self, ids: TokenIds, where: str) -> None:
        length, room = len(ids), self.spec.sampling.max_new_tokens
        check_prompt_length(length, self.spec.data, self.spec.key, where)
        if length + room > self.context:
            limit = f"max_new_tokens={room}" if self.spec.is_held_out else f"rollout.max_new_tokens={room}"
            sizes = f"the prompt's {length} tokens plus {limit} exceed the model's context of {self.context}"
            raise Overlong(f"{where}: {sizes}", length)
        if self.chat.vocab_size > self.vocab and ids.max() >= self.vocab:
            raise UserError(
                f"{where}: the prompt has token {ids.max()}, which is outside the model's vocabulary; check that the "
                "tokenizer is the model's own"
            )


def is_blank(answer: Any) -> bool:
    return answer is None or (isinstance(answer, float) and math.isnan(answer)) or not str(answer).strip()


def _canonical(row: Row) -> bytes:
    try:
        return _CANONICAL_JSON.encode(row).encode()
    except (TypeError, ValueError):  # a loader's keys need be neither text nor comparable
        return ascii(row).encode()
