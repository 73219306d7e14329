"""An episode's chat and its token ids, kept in step."""

from rlcore.core.trajectory import Trajectory
from rlcore.tasks.chat import ChatFormat, Message
from rlcore.tasks.data.tasks import Task
from rlcore.tasks.episodes.observations import NewMessages
from rlcore.tasks.episodes.tokens import TokenLog


class Conversation:
    def __init__(self, task: Task, chat: ChatFormat, stop_ids: frozenset[int], reply_prefix: str) -> None:
        self._task, self._chat, self._stop_ids, self._reply_prefix = task, chat, stop_ids, reply_prefix
        self.messages: list[Message] = [dict(message) for message in task.messages]
        self.tokens = TokenLog(task.prompt_ids)
        self.response = ""  # what the model has written since the last observation
        self._encoded = 0  # how many messages the tokens cover; the last of them is the reply in progress
        self._opening = ""  # of a reply, before the model has added to it
        self._is_observed = self._is_unanswered = False

    @property
    def transcript(self) -> str:
        if not self.tokens.turns:
            return ""
        return self._task.reply_prefix + self._text(self.tokens.turns[0][0], self.tokens.end)

    @property
    def finished_messages(self) -> list[Message]:
        """Without a reply that a limit has prevented."""
        return [each for at, each in enumerate(self.messages, 1) if at != self._encoded or not self._is_unanswered]

    def add_message(self, message: Message) -> None:
        self.messages.append(message)

    def add_text(self, text: str) -> None:
        self.open_reply()
        self.tokens.add_given(self._chat.encode_part(text))
        self.messages[-1]["content"] += text
        self._is_observed = True

    def open_reply(self) -> None:
        """Encode the messages that have been added, up to where the model goes on."""
        task, new = self._task, self.messages[self._encoded :]
        if not new:
            return
        if self._encoded:
            has_ended = len(self.tokens.ids) == self.tokens.end and self.tokens.ids[-1] in self._stop_ids
            added = NewMessages(new, self._chat, task.template_args)
            ids, self._opening = added.after_reply(self.messages[: self._encoded], has_ended)
            self.tokens.add_given(ids)
        else:
            self._opening = task.reply_prefix
            if len(new) > len(task.messages):  # the model has seen nothing yet, so these still belong to the prompt
                added = NewMessages(new[len(task.messages) :], self._chat, task.template_args)
                self.tokens = TokenLog(added.with_prompt(task.messages, self._reply_prefix))
        self.messages.append({"role": "assistant", "content": self._opening})
        self._encoded, self._is_observed, self._is_unanswered = len(self.messages), True, True

    def add_turn(self, turn: Trajectory) -> str:
        """Returns its text."""
        self.tokens.add_drawn(turn)
        written = self._text(self.tokens.end - len(turn.ids), self.tokens.end)
        self.messages[self._encoded - 1]["content"] += written
        text = self._opening + written
        self.response = text if self._is_observed else self.response + text
        self._opening, self._is_observed, self._is_unanswered = "", False, False
        return text

    def _text(self, start: int, end: int) -> str:
        return self._chat.decode(self.tokens.ids[start : end - (self.tokens.ids[end - 1] in self._stop_ids)])
