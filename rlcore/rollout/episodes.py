"""One rollout's side on the event loop: each episode is played, and scored as soon as it ends."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from rlcore.config.schema import Recipe
from rlcore.core.engine import Sampling, Stream
from rlcore.core.trajectory import Score, TokenIds, Trajectory
from rlcore.data.tasks import Task
from rlcore.rewards.results import Failure, Value
from rlcore.rollout.engine_relay import EngineRelay
from rlcore.rollout.failures import FailureWatch, Outcome
from rlcore.rollout.task_set import TaskSet, reward_inputs
from rlcore.workflows.episode import EpisodeState
from rlcore.workflows.play import play

OnTurn = Callable[[TokenIds, Trajectory], None]  # gets what the model has read, and what it wrote


class Assignment(NamedTuple):
    draw: int
    set: TaskSet
    task: Task


@dataclass
class Played:
    episode: EpisodeState
    outcome: Score | Failure | None = None  # None in the end: only a reward model scores it

    @property
    def failure(self) -> Failure | None:
        return self.outcome if isinstance(self.outcome, Failure) else None


class Episodes:
    def __init__(
        self,
        assignments: Sequence[Assignment],
        recipe: Recipe,
        seed: int,
        relay: EngineRelay,
        watch: FailureWatch,
        room: asyncio.Semaphore,
        on_turn: OnTurn | None,
    ) -> None:
        """An episode of several turns takes a place in `room`."""
        self.assignments, self._recipe, self._relay, self._watch = assignments, recipe, relay, watch
        self._seed, self._room, self._on_turn = seed, room, on_turn
        self.turns: list[Future[Trajectory]] = []
        self.count, self.ended = sum(each.set.spec.sampling.samples for each in assignments), 0
        self.has_users_code = any(each.set.spec.is_multi_turn for each in assignments)
        self.groups: list[list[Played]] = [[] for _ in assignments]

    async def run(self) -> None:
        work = []
        for group, (draw, own, task) in zip(self.groups, self.assignments, strict=True):
            streams = [Stream(self._seed, draw, sample) for sample in range(own.spec.sampling.samples)]
            group += [Played(own.episode(task, stream, self._generate)) for stream in streams]
            work += [
                self._finish(own, part)
                for part in ([group] if own.rule.needs.whole_group else [[each] for each in group])
            ]
        await _together(work)

    async def _generate(self, ids: TokenIds, sampling: Sampling, stream: Stream) -> Trajectory:
        self.turns.append(asked := self._relay.ask(ids, sampling, stream))
        turn = await asyncio.wrap_future(asked)
        if self._on_turn:
            self._on_turn(ids, turn)
        return turn

    async def _finish(self, own: TaskSet, batch: list[Played]) -> None:
        await _together(self._play(own, played) for played in batch)
        unscored = [played for played in batch if played.outcome is None]
        if unscored and own.spec.reward:
            inputs = [reward_inputs(played.episode, self._recipe.train.steps or 1) for played in unscored]
            for played, outcome in zip(unscored, await own.rule.score(inputs), strict=True):
                played.outcome = outcome
        elif not self._recipe.reward.model.path:
            for played in unscored:
                played.outcome = _without_reward(played.episode)
        for played in batch:
            self._watch.note(Outcome(own.spec.key, played.episode.task.where, played.failure))

    async def _play(self, own: TaskSet, played: Played) -> None:
        async with self._room if own.spec.is_multi_turn else nullcontext():
            result = await play(own.workflow, played.episode, own.spec.workflow)
        played.outcome = Score(*result) if isinstance(result, Value) else result
        self.ended += 1
        self._relay.news.set()


def _without_reward(episode: EpisodeState) -> Failure:
    if not episode.limit_hit:
        return Failure("it returned no reward, and reward.name is not set", "the workflow")
    reason = (
        f"{episode.limit_hit} ended it before it returned a reward. "
        "To score such an episode yourself, catch workflows.LimitReached"
    )
    return Failure(reason, "the workflow", "limit")


async def _together(work: Iterable[Awaitable[None]]) -> None:
    """If one fails or this is cancelled, the others are cancelled, and have ended on return."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for error in (result for result in results if isinstance(result, Exception)):
        raise error
