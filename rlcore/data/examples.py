"""From rows to the replies that SFT imitates and DPO compares."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.format import ChatFormat, Message, starts_with
from rlcore.chat.reply_text import prompt_before, reply_text
from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError
from rlcore.core.token_tree import TokenTree
from rlcore.core.trajectory import Group, Sample, TokenIds, Trajectory
from rlcore.data.parser import Entry, Findings, Overlong, check_prompt_length, for_each
from rlcore.data.prompts import PromptReader, is_among, not_renderable, question_of
from rlcore.data.rows import ABSENT, CHAT_COLUMNS, REPLY_COLUMNS, Row, column, is_learned, lookup

Turns = list[Group]  # each is one reply, with all that comes before it as its prompt


@dataclass
class ExampleParser:
    """Implements `rlcore.data.parser.Parser`. A row becomes a group: one sample for SFT, and two for DPO."""

    objective: Literal["sft", "dpo"]
    chat: ChatFormat
    vocab: int  # ids from here on cannot be scored
    context: int
    config: DataConfig
    key: str  # the block's name in the recipe
    findings: Findings = field(default_factory=Findings)

    def __post_init__(self) -> None:
        self._prompts = PromptReader(self.chat, self.config, self.key, self.findings)

    def settings(self) -> object | None:
        chat = self.chat.settings()
        return None if chat is None else [self.objective, chat, self.vocab, self.context]

    def finish(self, where: str, first_row: Row) -> None:
        if self.objective == "dpo" and not self.findings.has_a_preference:
            raise UserError(
                f"{self.key}.path={self.config.path}: chosen equals rejected in every row, so dpo cannot learn"
            )

    def parse(self, rows: Sequence[tuple[str, Row] | UserError]) -> list[Entry[Group] | UserError]:
        return for_each(self._entry, rows)

    def _entry(self, located: tuple[str, Row]) -> Entry[Group]:
        where, row = located
        prompt, sides = self._demonstration(row, where) if self.objective == "sft" else self._pair(row, where)
        group = replace(sides[0][0], samples=tuple(map(self._sample, sides)))
        self.findings.has_a_preference |= len({sample.response for sample in group.samples}) > 1
        # The rejected reply has the chosen one's prompt, which counts once in the fingerprint.
        sequences, rejected = _sequences(sides[0]), [sample.trajectory.ids for sample in group.samples[1:]]
        length = max([*map(len, sequences), *(len(group.prompt_ids) + len(ids) for ids in rejected)])
        tokens = b"".join(ids.tobytes() for ids in [*sequences, *rejected])
        return Entry(group, length, question_of(prompt), tokens, tokens)

    def _demonstration(self, row: Row, where: str) -> tuple[list[Message], list[Turns]]:
        if row.get("label") is False and "label" not in self.config.ignore_columns:  # as in KTO's rows
            raise UserError(
                f"{where} has label=false, which marks a bad reply; leave such rows out, or add "
                f"data.ignore_columns=[label] if it means something else"
            )
        if self.config.response_key == DataConfig.response_key:
            usual = REPLY_COLUMNS if "instruction" in row and row.keys().isdisjoint(CHAT_COLUMNS) else REPLY_COLUMNS[:2]
            if name := next((name for name in usual if name in row), None):
                row = row | {DataConfig.response_key: row[name]}
        prompt, rest, read_from = self._turns(row, where)
        replies = [message for message in rest if message["role"] == "assistant" and is_learned(message, where)]
        if not any(reply["content"].strip() or "tool_calls" in reply for reply in replies):
            raise UserError(f"{where} has no reply of the assistant to learn from; add one, or remove the row")
        return prompt, [self._scored_turns(prompt, rest, row, where, read_from)]

    def _turns(self, row: Row, where: str) -> tuple[list[Message], list[Message], str | None]:
        """The prompt, the turns after it, and the column that was read in full.

        Where a row has both a prompt and a reply, the prompt's few-shot turns must not be taken for replies.
        """
        config = self.config
        if lookup(row, config.response_key) not in (ABSENT, None):
            reply = self._reply(row, "response_key", where)
            if reply and reply[0]["role"] != "assistant":
                self._check_chat_has_prompt(reply, row, where)
                return *_split_at_first_reply(reply), config.response_key
            return self._prompt(row, where), reply, self._prompts.prompt_column(row)
        usual = CHAT_COLUMNS if self._prompts.has_usual_key else ()
        name = next((name for name in usual if name in row), self._prompts.prompt_key)
        if config.response_key == DataConfig.response_key and (chat := self._chat(row, name, where)) is not None:
            ends_with_reply = bool(chat) and chat[-1]["role"] == "assistant"
            if ends_with_reply or (name in CHAT_COLUMNS and config.response_key not in row):
                return *_split_at_first_reply(chat), name
        return self._prompt(row, where), self._reply(row, "response_key", where), None  # this names what is missing

    def _check_chat_has_prompt(self, chat: list[Message], row: Row, where: str) -> None:
        """Where the reply is a whole chat, the prompt's column is not used. So the chat must contain it."""
        name = self._prompts.prompt_key
        text = None if name in self.config.ignore_columns else lookup(row, name)
        if self._chat(row, name, where) is not None:
            prompt, turns = (
                [(each["role"], each["content"]) for each in own] for own in (self._prompt(row, where), chat)
            )
            if turns[: len(prompt)] != prompt:
                raise UserError(
                    f"{where}: the reply is a whole chat that does not begin with the messages in the column {name}; "
                    "make the two agree, or give only the reply"
                )
        elif len(chat) > 1 and isinstance(text, str) and not is_among(text, chat):
            raise UserError(
                f"{where}: the reply is a whole chat that lacks the text of the column {name}; move that text into "
                f"the chat, or add data.ignore_columns=[{name}]"
            )

    def _pair(self, row: Row, where: str) -> tuple[list[Message], list[Turns]]:
        names = self.config.chosen_key, self.config.rejected_key
        if missing := [name for name in names if lookup(row, name) is ABSENT]:
            raise UserError(
                f"{where} has no column {missing[0]!r}, and dpo needs a chosen and a rejected reply; set "
                f"{self.key}.chosen_key and {self.key}.rejected_key to two of: {', '.join(map(repr, row)) or '(none)'}"
            )
        replies = [self._reply(row, name, where) for name in ("chosen_key", "rejected_key")]
        if all(reply and reply[0]["role"] == "assistant" for reply in replies):
            if set(row) == set(names):
                raise UserError(
                    f"{where} has no prompt; add a column of prompts, or write both replies as lists of messages"
                )
            prompt = self._prompt(row, where)
        else:  # each is the whole chat
            self._check_chat_has_prompt(replies[0], row, where)
            prompt = replies[0][:-1]
            if prompt != replies[1][:-1] or not prompt:
                raise UserError(
                    f"{where}: chosen and rejected must be replies, or chats that differ only in the last one"
                )
            replies = [reply[-1:] for reply in replies]
        sides = [self._scored_turns(prompt, reply, row, where, None) for reply in replies]
        if any(len(_sequences(side)) != 1 for side in sides):
            raise UserError(f"{where}: chosen and rejected must each be one reply of the assistant")
        return prompt, sides

    def _prompt(self, row: Row, where: str) -> list[Message]:
        return self._prompts.messages(row, where)[0]

    def _chat(self, row: Row, name: str, where: str) -> list[Message] | None:
        value = lookup(row, name)
        return self._prompts.chat_in(value, name, where) if isinstance(value, list | str) else None

    def _reply(self, row: Row, setting: str, where: str) -> list[Message]:
        name = getattr(self.config, setting)
        value: Any = column(row, name, f"{self.key}.{setting}", where)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        messages = None if is_number else self._prompts.chat_in(value, name, where)
        return [{"role": "assistant", "content": str(value)}] if messages is None else messages

    def _scored_turns(
        self, start: list[Message], rest: list[Message], row: Row, where: str, read_from: str | None
    ) -> Turns:
        """Each of the assistant's turns in `rest`, with exactly the prompt from which the model would generate it."""
        prompt = self._prompts.complete(start, row, where, read_from, later=rest)
        messages, first = prompt.messages + rest, len(prompt.messages)
        learned = [at for at, each in enumerate(rest, first) if each["role"] == "assistant" and is_learned(each, where)]
        if not learned:
            return []
        if prompt.tools and not self._prompts.tool_format.is_native and any("tool_calls" in each for each in messages):
            raise UserError(
                f"{where} has tools and calls, but the chat template does not list tools; set model.chat_template to "
                f"one that does"
            )
        self._prompts.check_all_is_shown(prompt._replace(messages=messages), where, learned)
        turns = [self._turn(messages[: at + 1], prompt.template_args, where) for at in learned]
        check_prompt_length(len(turns[0].prompt_ids), self.config, self.key, where)
        return turns

    def _turn(self, messages: list[Message], args: dict[str, Any], where: str) -> Group:
        """The last message as the reply to those before it."""
        try:
            prompt = prompt_before(self.chat, messages, args)
            opened = self.chat.opened_thought(prompt)
            prefix = thoughts.continuation(opened, self.config.reply_prefix or "")
            reply = reply_text(self.chat, messages, prompt, args)
            reply = reply.removeprefix(prefix) if reply.startswith(prefix) else thoughts.continuation(prefix, reply)
            prompt += prefix
            (prompt + reply).encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        except Exception as error:  # a template can raise anything
            raise not_renderable(where, error) from None
        if thoughts.is_all_thought(prefix + reply):
            raise UserError(f"{where}: the recipe's reply_prefix opens a thought, which the reply does not close")
        prompt_ids, ids = self.chat.encode_reply(prompt, reply)
        if (length := len(prompt_ids) + len(ids)) > self.context:
            raise Overlong(f"{where} has {length} tokens, over the model's context of {self.context}", length)
        if self.chat.vocab_size > self.vocab and (largest := np.concatenate([prompt_ids, ids]).max()) >= self.vocab:
            raise UserError(
                f"{where} has token {largest}, which is outside the model's vocabulary; check that the tokenizer is "
                "the model's own"
            )
        trajectory = Trajectory.given(ids, np.ones(len(ids), bool))
        return Group(0, prompt, prompt_ids, (Sample(trajectory, prefix + self.chat.decode(ids[:-1]), None),))

    def _sample(self, turns: Turns) -> Sample:
        """It is a tree if the template rewrites earlier turns, as one does that strips their thinking."""
        if len(turns) == 1:
            return turns[0].samples[0]
        tree = TokenTree()
        for turn in turns:
            tree.add(turn.prompt_ids, turn.samples[0].trajectory, "")
        trajectory = tree.trajectory(turns[0].prompt_ids, "stop")
        return Sample(trajectory, self.chat.decode(trajectory.ids[:-1]), None)


def _sequences(turns: Turns) -> list[TokenIds]:
    """Each turn's context with its reply, unless the next turn's context begins with those tokens."""
    whole = [np.concatenate([turn.prompt_ids, turn.samples[0].trajectory.ids]) for turn in turns]
    rewritten = zip(whole, turns[1:], strict=False)
    return [ids for ids, later in rewritten if not starts_with(later.prompt_ids, ids)] + whole[-1:]


def _split_at_first_reply(chat: list[Message]) -> tuple[list[Message], list[Message]]:
    first = next((at for at, message in enumerate(chat) if message["role"] == "assistant"), len(chat))
    return chat[:first], chat[first:]
