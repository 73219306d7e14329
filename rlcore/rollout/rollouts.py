"""From tasks to scored groups."""

import asyncio
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace

from rlcore.config.schema import Recipe
from rlcore.core.trajectory import Group, Sample, Score
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Stopwatch
from rlcore.rewards.results import Failure
from rlcore.rollout.engine_relay import EngineRelay
from rlcore.rollout.episodes import Assignment, Episodes, OnTurn, Played
from rlcore.rollout.failures import FailureWatch, Floors, Outcome, RewardBroken
from rlcore.run.reward_model import RewardModel
from rlcore.workflows.conversation import shared_prompt
from rlcore.workflows.event_loop import event_loop


@dataclass
class Rollouts:
    recipe: Recipe
    relay: EngineRelay
    reward_model: RewardModel | None = None
    meanwhile: Callable[[], None] = lambda: None  # called between polls; it may raise to abandon the rollout
    advance: Callable[[int], None] = lambda ended: None  # gets the number of episodes that have just ended
    floors: Floors = field(default_factory=Floors)

    def __post_init__(self) -> None:
        self._room = asyncio.Semaphore(self.recipe.workflow.concurrency or sys.maxsize)
        self.seed = self.recipe.train.seed  # of the samples' random streams

    def new_watch(self, samples: int | None = None) -> FailureWatch:
        """For batches of that many samples, or else for the steps of training."""
        per_step = self.recipe.train.prompts_per_step * self.recipe.algorithm.group_size
        return FailureWatch(self.recipe.reward.max_failure_ratio, samples or per_step)

    def episodes(
        self, assignments: Sequence[Assignment], watch: FailureWatch, on_turn: OnTurn | None = None
    ) -> Episodes:
        return Episodes(assignments, self.recipe, self.seed, self.relay, watch, self._room, on_turn)

    def run(self, assignments: Sequence[Assignment], watch: FailureWatch, clock: Stopwatch) -> list[Group]:
        episodes = self.episodes(assignments, watch)
        try:
            self._drive(episodes, clock)
        except RewardBroken:  # the run may go on
            self.relay.abandon(episodes.turns)
            raise
        groups, failures = self.conclude([episodes], watch, clock)
        warn_of_failures(failures, groups)
        return groups

    def conclude(
        self, ended: Sequence[Episodes], watch: FailureWatch, clock: Stopwatch
    ) -> tuple[list[Group], list[Outcome]]:
        """Their groups, and the samples that have failed."""
        self.relay.abandon(turn for episodes in ended for turn in episodes.turns)
        pairs = [pair for episodes in ended for pair in zip(episodes.assignments, episodes.groups, strict=True)]
        everyone = [(assignment.set.spec.key, played) for assignment, group in pairs for played in group]
        if self.reward_model:
            with clock("reward"):
                self._add_learned([played for _, played in everyone if not played.failure])
        outcomes = [Outcome(name, played.episode.task.where, played.failure) for name, played in everyone]
        watch.judge(outcomes)
        for assignment, group in pairs:
            self.floors.note(
                assignment.set.spec.key, (each.outcome for each in group if isinstance(each.outcome, Score))
            )
        return [self._group(*pair) for pair in pairs], [outcome for outcome in outcomes if outcome.failure]

    def _drive(self, episodes: Episodes, clock: Stopwatch) -> None:
        """Rewards run while the engines generate, so their time is only what is left when the last episode ends."""
        loop, reported = event_loop(), 0
        work = loop.start(episodes.run())
        try:
            while not work.future.done():
                is_generating = reported < episodes.count
                with clock("rollout" if is_generating else "reward"):
                    self.meanwhile()
                    loop.catch_up(self.meanwhile, self.recipe.workflow.timeout if episodes.has_users_code else math.inf)
                    ended = episodes.ended
                    self.advance(ended - reported)
                    if (reported := ended) < episodes.count:
                        self.relay.exchange()
                    elif not is_generating:
                        wait([work.future], 0.2)
            self.advance(episodes.ended - reported)
            with clock("reward"):
                self.meanwhile()  # a scheduler's SIGTERM reaches every process, and is not the reward's failure
                work.future.result()
        finally:
            loop.cancel([work])

    def _add_learned(self, samples: list[Played]) -> None:
        model = self.reward_model
        assert model
        chats = [played.episode.conversation.finished_messages for played in samples]
        for played, learned in zip(samples, model.score(chats), strict=True):
            if isinstance(learned, Failure):
                played.outcome = learned
            elif isinstance(rule := played.outcome, Score):
                parts = {"rule": rule.reward, "model": learned} | rule.parts
                played.outcome = replace(rule, reward=rule.reward + model.weight * learned, parts=parts)
            else:
                played.outcome = Score(model.weight * learned, {"model": learned})

    def _group(self, assignment: Assignment, group: list[Played]) -> Group:
        draw, own, task = assignment
        prompt_ids = shared_prompt(task.prompt_ids, [played.episode.conversation.tokens for played in group])
        samples = []
        for played in group:
            conversation, score = played.episode.conversation, self._score(own.spec.key, played)
            trajectory = conversation.tokens.trajectory(len(prompt_ids), played.episode.finish_reason)
            turns, failure = len(conversation.tokens.turns), played.failure.kind if played.failure else None
            text = conversation.text_after(len(prompt_ids))
            samples.append(Sample(trajectory, text, score, turns, conversation.response, failure))
        prompt = task.prompt if len(prompt_ids) == len(task.prompt_ids) else own.chat.decode(prompt_ids)
        read = {name for played in group for name in played.episode.has_read if own.spec.is_held_out}
        variant = str(draw) if "seed" in read else repr(task.row) if "row" in read else ""
        return Group(draw, prompt, prompt_ids, tuple(samples), own.spec.name, variant)

    def _score(self, name: str, played: Played) -> Score | None:
        if played.failure:
            return None if played.failure.kind == "unavailable" else self.floors.of(name)
        assert isinstance(played.outcome, Score)
        return self.floors.with_accuracy(name, played.outcome, self.recipe.reward.pass_score)


_CONSEQUENCES = {
    "error": "have failed, and count as wrong",
    "timeout": "have run out of time, and count as wrong",
    "limit": "have hit a limit without a score, and count as wrong",
    "unavailable": "have failed through no fault of their replies, and are left out",
}


def warn_of_failures(failed: Sequence[Outcome], groups: Sequence[Group]) -> None:
    samples = max(len(failed), sum(len(group.samples) for group in groups))
    for kind, consequence in _CONSEQUENCES.items():
        own = [failure.described(where) for _, where, failure in failed if failure and failure.kind == kind]
        if own:
            warn(f"{len(own)} of {samples} samples {consequence}; first {own[0]}")
