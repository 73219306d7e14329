"""One set's reward: the weighted sum of its functions."""

import asyncio
import math
from collections.abc import Sequence

from rlcore.config.sets import RewardPart, SetSpec
from rlcore.core.trajectory import Score
from rlcore.tasks.scoring.builtin import JUDGES_OF_ACCURACY
from rlcore.tasks.scoring.conventions import RewardInputs
from rlcore.tasks.scoring.function import Failure, Needs, Result, Value
from rlcore.tasks.scoring.pool import RewardPool

_PARTIAL = RewardPart("eval", "partial_accuracy", "partial_accuracy", {}, weight=0.0)


def parts_to_call(spec: SetSpec) -> list[RewardPart]:
    """Partial accuracy is measured only where a built-in reward shows that the answers are results to compare."""
    is_measured = spec.is_held_out and any(part.name in JUDGES_OF_ACCURACY for part in spec.reward)
    return spec.reward + [_PARTIAL] * is_measured


class Rule:
    def __init__(self, spec: SetSpec, pool: RewardPool) -> None:
        self.parts, self._pool = parts_to_call(spec), pool
        needs = [Needs(), *map(pool.needs, self.parts)]
        self.needs = Needs(
            max((each.answer for each in needs), key=["nothing", "anything", "comparable"].index),
            tuple(name for each in needs for name in each.columns),
            any(each.whole_group for each in needs),
        )

    async def score(self, batch: Sequence[RewardInputs]) -> list[Score | Failure]:
        by_part = await asyncio.gather(*(self._results(part, batch) for part in self.parts))
        return [self._combined(results) for results in zip(*by_part, strict=True)]

    async def _results(self, part: RewardPart, batch: Sequence[RewardInputs]) -> list[Result]:
        calls = [batch] if self._pool.needs(part).whole_group else [[inputs] for inputs in batch]
        return [
            each for results in await asyncio.gather(*(self._pool.call(part, own) for own in calls)) for each in results
        ]

    def _combined(self, results: Sequence[Result]) -> Score | Failure:
        terms, numbers = [], dict[str, float]()
        for part, result in zip(self.parts, results, strict=True):
            if part is _PARTIAL:  # it must not cost a sample its score
                near = result.reward if isinstance(result, Value) else 0.0
                numbers.setdefault("partial_accuracy", max(near, numbers.get("accuracy", 0.0)))
            elif isinstance(result, Failure):
                return Failure(result.reason, "the reward" if part.key == "reward" else part.key)
            elif result is not None:
                terms += [part.weight * result.reward] * (part.weight != 0)
                numbers = self._logged(part, result) | numbers
        if not terms and any(part.weight for part in self.parts):
            return Failure("it gave None, so no part of it applies to this sample")
        return (
            Score(sum(terms), numbers) if math.isfinite(sum(terms)) else Failure("the sum of its parts is not finite")
        )

    def _logged(self, part: RewardPart, value: Value) -> dict[str, float]:
        if part.label is None:
            has_others = any(other.label and other is not _PARTIAL for other in self.parts)
            return ({part.name.rpartition(":")[2]: value.reward} if has_others else {}) | value.parts
        own = {name if name == "accuracy" else f"{part.label}/{name}": number for name, number in value.parts.items()}
        return {part.label: value.reward} | own
