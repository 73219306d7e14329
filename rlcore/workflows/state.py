"""The side of an episode that a workflow does not see: its tokens, its limits, its clock and its turns in flight.

An episode may hold several chats: the task's own, a workflow's branches, and each call of the endpoint. All of them
take their turns through `begin_turn`, from any thread, and several at once.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol

from rlcore.chat.format import ChatFormat, Message
from rlcore.chat.history import History
from rlcore.chat.tool_format import ToolFormat
from rlcore.core.engine import Sampling, Stream
from rlcore.core.token_tree import TokenTree, Turn
from rlcore.core.trajectory import FinishReason, Score, TokenIds, Trajectory
from rlcore.data.tasks import Task
from rlcore.rewards.results import usable

# Its last argument is the replica that holds the episode's earlier turns, if it has had any.
Generate = Callable[[TokenIds, Sampling, Stream, int | None], Future[Trajectory]]
MAX_TURNS = "workflow.max_turns"
REFUSAL = " allows no further turn"  # after a limit's name


class LimitReached(BaseException):
    """`generate` raises this when the episode has no turns or no tokens left.

    If the workflow does not catch it, the episode ends and is scored as it stands. `except Exception` does not catch
    it, so a loop that retries on errors still ends.
    """


class ContextFull(LimitReached):
    """A shorter context would still get a turn."""

    def __init__(self, message: str, tokens: int) -> None:
        super().__init__(message)
        self.tokens = tokens  # of the context


class Opening(NamedTuple):
    """How a chat's first turn begins."""

    prompt_ids: TokenIds  # the samples of a group share these, as far as they are the same
    reply_at: int  # how many tokens the context had when the reply began; a workflow may add text after that
    text: str  # the end of those tokens that belongs to the reply, such as a think tag


class Chat(Protocol):
    """What rewards and logs read of a chat."""

    @property
    def opening(self) -> Opening: ...

    @property
    def response(self) -> str:
        """What the model has written since the last observation."""

    @property
    def finished_messages(self) -> list[Message]: ...

    @property
    def prompt_messages(self) -> int | None:
        """How many of the messages are the prompt; None if that is plain text."""


@dataclass(eq=False)
class EpisodeState:
    task: Task
    chat_format: ChatFormat
    tool_format: ToolFormat
    reply_prefix: str
    sampling: Sampling
    stream: Stream
    seed: int  # for the workflow's environment
    max_turns: int
    max_length: int  # of a context with its reply, in tokens
    generate: Generate
    renders_each_turn: bool = False  # workflow.history is `template`
    tree: TokenTree = field(default_factory=TokenTree)
    last_chat: Chat | None = None  # the one that has had the last turn; rewards read it
    turn_rewards: dict[int, float] = field(default_factory=dict)  # that the workflow has given, by the turn's number
    limit_hit: str | None = None  # the limit that has prevented the last turn
    has_read: set[str] = field(default_factory=set)  # of "seed" and "row", which can make one prompt many problems
    is_over: bool = False
    blocks: bool = False  # the workflow is a plain `def`, so `generate` waits for the reply
    _opening: Opening | None = None  # of the first turn
    _history: History | None = None
    _pending: set["PendingTurn"] = field(default_factory=set)
    _at_end: list[Callable[[], object]] = field(default_factory=list)
    _limits_met: set[str] = field(default_factory=set)
    _begun: int = 0  # turns, with those that were abandoned
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _clock: Callable[[], float] = time.monotonic
    _own_seconds: float = 0.0
    _own_since: float | None = None  # None while the model writes

    def begin(self, clock: Callable[[], float], *, blocks: bool) -> None:
        self._clock, self.blocks, self._own_since = clock, blocks, clock()

    def end(self) -> None:
        """It aborts the turns that the model is still writing. Afterwards the tree does not change."""
        with self._lock:
            self.is_over, pending = True, list(self._pending)
            callbacks, self._at_end = self._at_end, []
        for turn in pending:
            turn.future.cancel()
        for callback in callbacks:
            callback()

    def at_end(self, callback: Callable[[], object]) -> None:
        """It is called once: at once if the episode is over. It must not block."""
        with self._lock:
            if not self.is_over:
                return self._at_end.append(callback)
        callback()

    def charge(self, seconds: float) -> None:
        """For time in which the workflow has blocked the others, and the clock has stood still."""
        self._own_seconds += seconds

    @property
    def own_seconds(self) -> float:
        """The workflow's own time. How long a turn takes depends on the other episodes."""
        since = self._own_since
        return self._own_seconds + (0 if since is None else self._clock() - since)

    @property
    def history(self) -> History:
        """Renders whole chats, and knows the replies of all chats."""
        with self._lock:
            self._history = self._history or History(self.chat_format, self.tool_format, self.reply_prefix)
            return self._history

    @property
    def template_args(self) -> dict[str, Any]:
        """The row's own, without its tools."""
        return {name: value for name, value in self.task.template_args.items() if name != "tools"}

    @property
    def turns_left(self) -> int:
        return self.max_turns - len(self.tree.turns) - len(self._pending)

    @property
    def finish_reason(self) -> FinishReason:
        turns = self.tree.turns
        return "length" if self.limit_hit else turns[-1].drawn.finish_reason if turns else "abort"

    @property
    def prompt_ids(self) -> TokenIds | None:
        """Those of the first turn's context that count as its prompt; None without a turn."""
        return self._opening.prompt_ids if self._opening else None

    @property
    def transcript(self) -> str:
        """From the start of the first reply to the end of the last turn. Each further branch begins a new line."""
        return self._opening.text + self._text_from(self._opening.reply_at) if self._opening else ""

    def text_after(self, prompt_ids: TokenIds) -> str:
        """The transcript, after whatever else the model read that is not in that prompt."""
        if not self._opening or len(prompt_ids) == self._opening.reply_at:
            return self.transcript
        # Decoded alone, the rest could lose a space or half a character at its start.
        whole, prompt = self._text_from(0), self.chat_format.decode(prompt_ids)
        return whole.removeprefix(commonprefix([prompt, whole]))  # noqa: RUF071 (these are no paths)

    def reward_turn(self, number: int, reward: float) -> None:
        with self._lock:
            self.check_is_running()
            if not isinstance(number, int) or not 0 <= number < len(self.tree.turns):
                raise ValueError(f"there is no turn {number!r} to reward: the model has had {len(self.tree.turns)}")
            self.turn_rewards[number] = self.turn_rewards.get(number, 0.0) + usable(reward, "a turn's reward")

    def with_turn_rewards(self, score: Score) -> Score:
        turns = range(len(self.tree.turns) if self.turn_rewards else 0)
        return score.with_turn_rewards([self.turn_rewards.get(number, 0.0) for number in turns])

    def check_is_running(self) -> None:
        if self.is_over:  # no `Exception`, so that a loop that retries on errors ends too
            raise asyncio.CancelledError("the episode is over")

    def sampling_for(
        self, tools: list[dict[str, Any]], max_new_tokens: int | None = None, stop: str | Sequence[str] | None = None
    ) -> Sampling:
        """`stop` replaces the usual stop strings of a chat with these tools."""
        usual = self.sampling.stop_strings + self.tool_format.stop_strings(tools)
        stops = usual if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        limit = self.sampling.max_new_tokens if max_new_tokens is None else max_new_tokens
        if not isinstance(limit, int) or limit < 1 or not all(text and isinstance(text, str) for text in stops):
            raise ValueError(
                f"max_new_tokens={limit!r} must be a whole number of at least 1, and stop={stops!r} must hold only text"
            )
        return replace(self.sampling, max_new_tokens=min(limit, self.sampling.max_new_tokens), stop_strings=stops)

    def room_after(self, tokens: int) -> int:
        """For the reply to a context of that length. Raises `LimitReached` if it gets no turn."""
        with self._lock:
            if (room := self.max_length - tokens) < 1 or not self.turns_left:
                self.limit_hit = "workflow.max_tokens or the model's context" if room < 1 else MAX_TURNS
                self._limits_met.add(self.limit_hit)
                message = self.limit_hit + REFUSAL
                raise ContextFull(message, tokens) if self.turns_left else LimitReached(message)
            return room

    def blame_limit(self, error: str) -> bool:
        """Whether a limit has ended an agent that died with this error, and if so notes it.

        It has if it refused the last call. After a refusal, another sub-agent may still have begun a turn, and then
        only the error can tell.
        """
        with self._lock:
            self.limit_hit = self.limit_hit or next(
                (each for each in self._limits_met if each + REFUSAL in error), None
            )
            return self.limit_hit is not None

    def begin_turn(self, chat: Chat, context: TokenIds, sampling: Sampling) -> "PendingTurn":
        """Submit the request. The caller must wait for the result; if it gives up, the turn is never trained on."""
        with self._lock:
            self.check_is_running()
            room = self.room_after(len(context))
            sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
            turns = self.tree.turns
            if sampling.routes_from is not None and turns:  # the earlier turns have those of all that they read
                sampling = replace(sampling, routes_from=max(0, self.tree.match(context).length - 1))
            stream, replica = self.stream._replace(turn=self._begun), turns[-1].drawn.replica if turns else None
            turn = PendingTurn(self, chat, context, self.generate(context, sampling, stream, replica))
            self._pending.add(turn)
            self._own_seconds, self._own_since = self.own_seconds, None
            self._begun, self.limit_hit = self._begun + 1, None
            return turn

    def _keep(self, turn: "PendingTurn", drawn: Trajectory) -> Turn:
        text = self._decode(drawn.ids)
        with self._lock:
            self.check_is_running()  # its sample may be in the making
            self._opening, self.last_chat = self._opening or turn.chat.opening, turn.chat
            self._forget(turn)
            return self.tree.add(turn.context, drawn, text)

    def _forget(self, turn: "PendingTurn") -> None:
        with self._lock:
            self._pending.discard(turn)
            if not self._pending and self._own_since is None:
                self._own_since = self._clock()

    def _text_from(self, start: int) -> str:
        if start == (last := self.tree.turns[-1]).start:  # so the reply of a single turn is decoded once
            return last.text
        ids, cuts = self.tree.ids, [start, *(first for first, _ in self.tree.forks), len(self.tree)]
        return "\n".join(self._decode(ids[first:end]) for first, end in pairwise(cuts))

    def _decode(self, ids: TokenIds) -> str:
        return self.chat_format.decode(ids[: len(ids) - (ids[-1] in self.sampling.stop_ids)])


@dataclass(frozen=True, eq=False)
class PendingTurn:
    """A turn that the model is writing. It joins the tree only when its caller gets it."""

    state: EpisodeState
    chat: Chat
    context: TokenIds
    future: Future[Trajectory]

    async def result(self) -> Turn:
        """Cancelling this aborts the request."""
        try:
            return self.state._keep(self, await asyncio.wrap_future(self.future))
        finally:
            self.state._forget(self)

    def abandon(self) -> None:
        """For a caller that will not wait after all."""
        self.future.cancel()
        self.state._forget(self)

    def wait(self) -> Turn:
        try:
            return self.state._keep(self, self.future.result())
        except CancelledError:
            raise asyncio.CancelledError("the episode is over") from None
        finally:
            self.state._forget(self)
