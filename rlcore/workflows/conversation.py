"""An episode's chat and its token ids, kept in step. The ids only ever grow at their end."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.format import ChatFormat, Message
from rlcore.chat.observations import NewMessages
from rlcore.core.routes import HeldRoutes
from rlcore.core.support import Support
from rlcore.core.trajectory import FinishReason, TokenIds, Trajectory
from rlcore.data.tasks import Task


class TokenLog:
    def __init__(self, prompt_ids: TokenIds) -> None:
        self.ids = prompt_ids
        self.turns: list[tuple[int, Trajectory]] = []  # each with the place at which it begins

    def add_given(self, ids: TokenIds) -> None:
        self.ids = np.concatenate([self.ids, ids])

    def add_drawn(self, turn: Trajectory) -> None:
        self.turns.append((len(self.ids), turn))
        self.add_given(turn.ids)

    @property
    def end(self) -> int:
        """Of the last turn. The model never saw what was added after it."""
        return self.turns[-1][0] + len(self.turns[-1][1].ids) if self.turns else 0

    def trajectory(self, start: int, finish_reason: FinishReason) -> Trajectory:
        if len(self.turns) == 1 and self.turns[0][0] == start:  # the usual case needs no copy
            return replace(self.turns[0][1], finish_reason=finish_reason)
        ids = self.ids[start : self.end]
        whole = Trajectory.given(ids, np.zeros(len(ids), np.bool_))
        for at, turn in self.turns:
            own = slice(at - start, at - start + len(turn.ids))
            whole.mask[own], whole.logprobs[own], whole.versions[own] = turn.mask, turn.logprobs, turn.versions
        replica = self.turns[-1][1].replica if self.turns else 0
        held = [turn.routes for _, turn in self.turns if turn.routes]
        routes = HeldRoutes(parts=held) if held else None
        return replace(whole, finish_reason=finish_reason, replica=replica, support=self._support(start), routes=routes)

    def _support(self, start: int) -> Support | None:
        parts, end = [], start
        for at, turn in self.turns:
            if turn.support:
                parts += [Support.whole(at - end), turn.support]
                end = at + len(turn.ids)
        return Support.joined([*parts, Support.whole(self.end - end)]) if parts else None


def shared_prompt(prompt_ids: TokenIds, logs: Sequence[TokenLog]) -> TokenIds:
    """All of the task's prompt, unless a workflow has added messages to it before the first turn."""
    for log in (log for log in logs if log.turns):
        own = log.ids[: min(len(prompt_ids), log.turns[0][0])]
        (differences,) = np.nonzero(own != prompt_ids[: len(own)])
        prompt_ids = prompt_ids[: differences[0] if len(differences) else len(own)]
    return prompt_ids


class Conversation:
    """A reply's message holds all of its text as the model read or wrote it, with its thought and its calls."""

    def __init__(self, task: Task, chat: ChatFormat, stop_ids: frozenset[int], reply_prefix: str) -> None:
        self._task, self._chat, self._stop_ids, self._reply_prefix = task, chat, stop_ids, reply_prefix
        self.messages: list[Message] = [dict(message) for message in task.messages]
        self.tokens = TokenLog(task.prompt_ids)
        self.response = ""  # what the model has written since the last observation
        self._encoded = 0  # how many messages the tokens cover; the last of them is the reply in progress
        self._opening = ""  # of a reply, before the model has added to it
        self._first_opening, self._first_reply_at = "", 0  # that of the first reply, and how many tokens end with it
        self._closed: list[tuple[Message, str]] = []  # ends of thoughts that are in the tokens, and not yet read
        self._is_observed = self._is_unanswered = False
        self._decoded = 0, 0, ""

    @property
    def transcript(self) -> str:
        """From the start of the first reply to the end of the last turn."""
        return self._first_opening + self._text(self._first_reply_at, self.tokens.end) if self.tokens.turns else ""

    def text_after(self, prompt_tokens: int) -> str:
        """The transcript, after whatever else the model read that is not among its first `prompt_tokens` tokens."""
        if not self.tokens.turns or prompt_tokens == self._first_reply_at:
            return self.transcript
        # Decoded alone, the rest could lose a space or half a character at its start.
        whole, prompt = self._text(0, self.tokens.end), self._chat.decode(self.tokens.ids[:prompt_tokens])
        return whole.removeprefix(commonprefix([prompt, whole]))  # noqa: RUF071 (these are no paths)

    @property
    def finished_messages(self) -> list[Message]:
        """Without a reply that a limit has prevented."""
        return [each for at, each in enumerate(self.messages, 1) if at != self._encoded or not self._is_unanswered]

    @property
    def is_thinking(self) -> bool:
        """Whether the reply in progress is inside a thought."""
        return bool(self._encoded) and thoughts.is_open(self._reply["content"])

    def add_message(self, message: Message) -> None:
        self.messages.append(message)

    def add_result(self, message: Message) -> None:
        """Results that the user passes on share one message, since a template may want the roles to alternate."""
        last = self.messages[-1]
        is_unread = len(self.messages) > max(self._encoded, len(self._task.messages))
        if is_unread and last["role"] == message["role"] == "user":
            last["content"] += "\n" + message["content"]
        else:
            self.add_message(message)

    def add_text(self, text: str) -> None:
        self.open_reply()
        text = thoughts.continuation(self._reply["content"], text)
        self.tokens.add_given(self._chat.encode_part(text))
        self._reply["content"] += text
        if thoughts.is_open(self._opening) and not self.is_thinking:
            self._opening = ""
        self._is_observed = True

    def open_reply(self) -> None:
        """Encode the messages that have been added, up to where the model goes on.

        Nothing can follow the token with which the model has ended its turn, so after that a new reply begins.
        """
        task, new = self._task, self.messages[self._encoded :]
        if self._encoded:
            stop_token = self._stop_token()
            if not new and stop_token is None:
                return
            since = self.messages[len(task.messages) : self._encoded]
            added = NewMessages(new, self._chat, task.template_args)
            ids, self._opening = added.after_reply(task.messages, since, stop_token)
            if stop_token is None:
                self._close_thought()
            self.tokens.add_given(ids)
        else:
            self._opening = task.reply_prefix
            if len(new) > len(task.messages):  # the model has seen nothing yet, so these still belong to the prompt
                added = NewMessages(new[len(task.messages) :], self._chat, task.template_args)
                ids, self._opening = added.with_prompt(task.messages, self._reply_prefix)
                self.tokens = TokenLog(ids)
            self._first_opening, self._first_reply_at = self._opening, len(self.tokens.ids)
        self.messages.append({"role": "assistant", "content": self._opening})
        self._encoded, self._is_observed, self._is_unanswered = len(self.messages), True, True

    def add_turn(self, turn: Trajectory) -> str:
        """Returns its text."""
        self.tokens.add_drawn(turn)
        written = self._text(self.tokens.end - len(turn.ids), self.tokens.end)
        text = self._opening + written
        if not self._is_observed:
            self.response += text
        elif self.is_thinking and not thoughts.is_open(self._opening):
            self.response = thoughts.OPEN + text  # or a reward would take thoughts for an answer
        else:
            self.response = text
        self._reply["content"] += written
        for reply, end in self._closed:
            reply["content"] += end
        self._opening, self._closed, self._is_observed, self._is_unanswered = "", [], False, False
        return text

    @property
    def _reply(self) -> Message:
        return self.messages[self._encoded - 1]

    def _stop_token(self) -> str | None:
        """The one with which the model has ended the reply in progress, if it has."""
        is_drawn = len(self.tokens.ids) == self.tokens.end and not self._is_unanswered
        return self._chat.decode(self.tokens.ids[-1:]) if is_drawn and self.tokens.ids[-1] in self._stop_ids else None

    def _close_thought(self) -> None:
        """A message interrupts a reply that was cut off while it thought. The model should read a whole turn.

        The reply's message gets the tag only when the model has read it. If a limit prevents the next turn, a reward
        still sees that the last reply was cut off.
        """
        knows_tag = thoughts.CLOSE in self._chat.vocabulary or thoughts.CLOSE in self._chat.template_text
        if knows_tag and thoughts.is_all_thought(self._reply["content"]):
            end = "\n" * (not self._reply["content"].endswith("\n")) + thoughts.CLOSE
            self.tokens.add_given(self._chat.encode_part(end))
            self._closed.append((self._reply, end))

    def _text(self, start: int, end: int) -> str:
        """The last result is kept, so the reply of a single turn, which is also its transcript, is decoded once."""
        if self._decoded[:2] != (start, end):
            ids = self.tokens.ids[start : end - (self.tokens.ids[end - 1] in self._stop_ids)]
            self._decoded = start, end, self._chat.decode(ids)
        return self._decoded[2]
