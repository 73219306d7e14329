"""From a data block to the replies that SFT imitates and DPO compares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

import numpy as np

from rlcore.config.schema import DataConfig
from rlcore.core.errors import UserError
from rlcore.core.trajectory import Group, Sample, Trajectory
from rlcore.tasks.chat import ChatFormat, Message
from rlcore.tasks.rows import Row, as_messages, check_prompt_length, checked_prompt, column, read_rows, rendering

Example = list[Group]  # one row: several groups only where a template rewrites the earlier turns of a chat
_CHAT_COLUMN = "messages"


@dataclass(frozen=True)
class ExampleReader:
    chat: ChatFormat
    vocab: int  # ids from here on cannot be scored
    context: int
    config: DataConfig
    key: str  # the block's name in the recipe

    def read(self, objective: Literal["sft", "dpo"]) -> list[Example]:
        parse: Callable[[Row, str], Example] = self._demonstration if objective == "sft" else self._pair
        rows = list(read_rows(self.config.path, self.key))
        examples = [parse(row, where) for where, row in rows]
        if objective == "dpo" and all(len({each.response for each in pair.samples}) == 1 for (pair,) in examples):
            raise UserError(
                f"{self.key}.path={self.config.path}: chosen equals rejected in every row, so dpo cannot learn"
            )
        return examples

    def _demonstration(self, row: Row, where: str) -> Example:
        config = self.config
        name = _CHAT_COLUMN if _CHAT_COLUMN in row else config.prompt_key
        is_whole_chat = row.get(config.response_key) is None and config.response_key == DataConfig.response_key
        if is_whole_chat and isinstance(row.get(name), list):
            messages = as_messages(row[name], "user", name, where, self.chat)
            prompt = list(takewhile(lambda message: message["role"] != "assistant", messages))
            rest = messages[len(prompt) :]
        else:
            prompt, rest = self._prompt(row, where), self._reply(row, "response_key", where)
        if not any(message["role"] == "assistant" and message["content"].strip() for message in rest):
            raise UserError(f"{where} has no reply of the assistant to learn from")
        return self._scored_turns(prompt, rest, where)

    def _pair(self, row: Row, where: str) -> Example:
        if missing := [name for name in (self.config.chosen_key, self.config.rejected_key) if name not in row]:
            raise UserError(
                f"{where} has no column {missing[0]!r}, and dpo needs a chosen and a rejected reply; set "
                f"{self.key}.chosen_key and {self.key}.rejected_key to two of: {', '.join(map(repr, row)) or '(none)'}"
            )
        replies = [self._reply(row, name, where) for name in ("chosen_key", "rejected_key")]
        if all(reply and reply[0]["role"] == "assistant" for reply in replies):
            prompt = self._prompt(row, where)
        else:  # each is the whole chat
            prompt = replies[0][:-1]
            if prompt != replies[1][:-1] or not prompt:
                raise UserError(
                    f"{where}: chosen and rejected must be replies, or chats that differ only in the last one"
                )
            replies = [reply[-1:] for reply in replies]
        sides = [self._scored_turns(prompt, reply, where) for reply in replies]
        if any(len(side) != 1 for side in sides):
            raise UserError(f"{where}: chosen and rejected must each be one reply of the assistant")
        (chosen,), (rejected,) = sides
        return [replace(chosen, samples=chosen.samples + rejected.samples)]

    def _prompt(self, row: Row, where: str) -> list[Message]:
        name = self.config.prompt_key
        return as_messages(column(row, name, f"{self.key}.prompt_key", where), "user", name, where, self.chat)

    def _reply(self, row: Row, setting: str, where: str) -> list[Message]:
        name = getattr(self.config, setting)
        value: Any = column(row, name, f"{self.key}.{setting}", where)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return as_messages(str(value) if is_number else value, "assistant", name, where, self.chat)

    def _scored_turns(self, prompt: list[Message], rest: list[Message], where: str) -> list[Group]:
        """Each of the assistant's turns in `rest`, in the very context in which the model would generate it."""
        messages = checked_prompt(prompt, self.config, where) + rest
        groups: list[Group] = []
        for end in range(len(messages) - len(rest), len(messages)):
            if messages[end]["role"] == "assistant":
                turn = self._turn(messages[: end + 1], where)
                if groups and (longer := self._continued(groups[-1], turn)):
                    groups[-1] = longer
                else:
                    groups.append(turn)
        if groups:
            check_prompt_length(len(groups[0].prompt_ids), self.config, self.key, where)
        return groups

    def _turn(self, messages: list[Message], where: str) -> Group:
        prefix = self.config.reply_prefix or ""
        with rendering(where):
            prompt = self.chat.render(messages[:-1])
            prompt, reply = prompt + prefix, self.chat.reply_text(messages, prompt).removeprefix(prefix)
            (prompt + reply).encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        prompt_ids, ids = self.chat.encode_reply(prompt, reply)
        if (length := len(prompt_ids) + len(ids)) > self.context:
            raise UserError(f"{where} has {length} tokens, over the model's context of {self.context}; shorten it")
        if (largest := np.concatenate([prompt_ids, ids]).max()) >= self.vocab:
            raise UserError(f"{where} has token {largest}, which the model lacks")
        trajectory = Trajectory.given(ids, np.ones(len(ids), bool))
        return Group(0, prompt, prompt_ids, (Sample(trajectory, prefix + self.chat.decode(ids[:-1]), None),))

    def _continued(self, earlier: Group, turn: Group) -> Group | None:
        """Both as one sequence, if the later turn's context begins with the earlier one's tokens."""
        before, reply = earlier.samples[0].trajectory, turn.samples[0].trajectory
        known = np.concatenate([earlier.prompt_ids, before.ids])
        if not np.array_equal(turn.prompt_ids[: len(known)], known):
            return None
        between = turn.prompt_ids[len(known) :]
        ids = np.concatenate([before.ids, between, reply.ids])
        mask = np.concatenate([before.mask, np.zeros(len(between), bool), reply.mask])
        return replace(earlier, samples=(Sample(Trajectory.given(ids, mask), self.chat.decode(ids[:-1]), None),))
