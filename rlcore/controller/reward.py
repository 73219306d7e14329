"""The recipe's whole reward: its function, its model, or the sum of both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlcore.controller.reward_model import RewardModel
from rlcore.core.trajectory import Score
from rlcore.tasks.reward_function import RewardInputs
from rlcore.tasks.scorer import RewardFailure, Scorer


@dataclass(frozen=True)
class Reward:
    rule: Scorer | None
    model: RewardModel | None

    def scores(self, batch: Sequence[RewardInputs]) -> Iterator[Score | RewardFailure]:
        """The function runs only when a score is taken, so that the caller can give up on a broken one."""
        if self.model is None:
            assert self.rule
            yield from map(self.rule.score, batch)
            return
        for inputs, learned in zip(batch, self.model.score([inputs.messages for inputs in batch]), strict=True):
            if isinstance(learned, RewardFailure):
                yield learned
            elif self.rule is None:
                yield Score(self.model.weight * learned, {"model": learned})
            elif isinstance(rule := self.rule.score(inputs), RewardFailure):
                yield rule
            else:
                parts = {"rule": rule.reward, "model": learned} | rule.parts
                yield Score(rule.reward + self.model.weight * learned, parts)
