"""From tasks to scored groups."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass

from rlcore.config.schema import Recipe
from rlcore.controller.engine_relay import EngineRelay
from rlcore.controller.episodes import Assignment, Episodes, Played
from rlcore.controller.failure_watch import FailureWatch, RewardBroken, described
from rlcore.controller.reward_model import RewardModel
from rlcore.core.trajectory import Group, Sample, Score
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Stopwatch
from rlcore.tasks.episodes.event_loop import event_loop
from rlcore.tasks.episodes.tokens import shared_prompt
from rlcore.tasks.scoring.function import Failure


@dataclass
class Rollouts:
    recipe: Recipe
    relay: EngineRelay
    reward_model: RewardModel | None = None
    meanwhile: Callable[[], None] = lambda: None  # called between polls; it may raise to abandon the rollout
    advance: Callable[[int], None] = lambda ended: None  # gets the number of episodes that have just ended

    def new_watch(self) -> FailureWatch:
        return FailureWatch(self.recipe.reward.max_failure_ratio)

    def run(
        self, assignments: Sequence[Assignment], watch: FailureWatch, clock: Stopwatch, whole_batch: int = 0
    ) -> list[Group]:
        """They may only top up a batch of `whole_batch` groups. If so few all fail, the reward need not be broken."""
        episodes = Episodes(assignments, self.recipe, self.relay, watch)
        try:
            self._drive(episodes, clock)
        except RewardBroken:  # the run may go on
            self.relay.abandon()
            raise
        self.relay.abandon()
        everyone = [played for group in episodes.groups for played in group]
        if self.reward_model:
            with clock("reward"):
                self._add_learned([each for each in everyone if not isinstance(each.outcome, Failure)], watch)
        failures = [
            described(each.outcome, each.episode.task.where) for each in everyone if isinstance(each.outcome, Failure)
        ]
        if len(failures) == len(everyone) and len(assignments) >= whole_batch:
            raise RewardBroken(f"all {len(failures)} sample(s) have failed; first {failures[0]}", len(failures))
        if failures:
            warn(f"{len(failures)} of {len(everyone)} samples have failed, and are left out; first {failures[0]}")
        return [_group(*pair) for pair in zip(assignments, episodes.groups, strict=True)]

    def _drive(self, episodes: Episodes, clock: Stopwatch) -> None:
        """Rewards run while the engines generate, so their time is only what is left when the last episode ends."""
        loop, reported = event_loop(), 0
        with loop.running(episodes.run()) as finished:
            while not finished.done():
                is_generating = reported < episodes.count
                with clock("rollout" if is_generating else "reward"):
                    self.meanwhile()
                    loop.catch_up(self.meanwhile, self.recipe.workflow.timeout if episodes.has_users_code else math.inf)
                    ended = episodes.ended
                    self.advance(ended - reported)
                    if (reported := ended) < episodes.count:
                        self.relay.exchange()
                    elif not is_generating:
                        wait([finished], 0.2)
            self.advance(episodes.ended - reported)
            with clock("reward"):
                self.meanwhile()  # a scheduler's SIGTERM reaches every process, and is not the reward's failure
                finished.result()

    def _add_learned(self, samples: list[Played], watch: FailureWatch) -> None:
        model = self.reward_model
        assert model
        chats = [played.episode.conversation.finished_messages for played in samples]
        for played, learned in zip(samples, model.score(chats), strict=True):
            watch.note("reward.model", learned, played.episode.task.where)
            if isinstance(learned, Failure):
                played.outcome = learned
            elif isinstance(rule := played.outcome, Score):
                parts = {"rule": rule.reward, "model": learned} | rule.parts
                played.outcome = Score(rule.reward + model.weight * learned, parts)
            else:
                played.outcome = Score(model.weight * learned, {"model": learned})


def _group(assignment: Assignment, group: list[Played]) -> Group:
    draw, own, task = assignment
    prompt_ids = shared_prompt(task.prompt_ids, [played.episode.conversation.tokens for played in group])
    samples = []
    for played in group:
        conversation, score = played.episode.conversation, played.outcome
        trajectory = conversation.tokens.trajectory(len(prompt_ids), played.episode.finish_reason)
        turns = len(conversation.tokens.turns), conversation.response
        samples.append(Sample(trajectory, conversation.transcript, score if isinstance(score, Score) else None, *turns))
    prompt = task.prompt if len(prompt_ids) == len(task.prompt_ids) else own.chat.decode(prompt_ids)
    read = {name for played in group for name in played.episode.has_read}
    variant = str(draw) if "seed" in read else repr(task.row) if "row" in read else ""
    return Group(draw, prompt, prompt_ids, tuple(samples), own.spec.name, variant)
