"""Scoring a task set's samples: the weighted sum of its reward functions, and the parts that are logged."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import TypeVar

from rlcore.config.sets import RewardPart, SetSpec
from rlcore.core.trajectory import Score
from rlcore.rewards.builtin import JUDGES_OF_ACCURACY
from rlcore.rewards.function import RequiredInputs, RewardInputs
from rlcore.rewards.pool import RewardPool
from rlcore.rewards.results import Failure, Result, Value, usable

T = TypeVar("T")
_PARTIAL = RewardPart("eval", "partial_accuracy", "partial_accuracy", {}, weight=0.0)


def parts_to_call(spec: SetSpec) -> list[RewardPart]:
    """Partial accuracy is measured only where a built-in reward shows that the answers are results to compare."""
    is_measured = spec.is_held_out and any(part.name in JUDGES_OF_ACCURACY for part in spec.reward)
    return [*spec.reward, _PARTIAL] if is_measured else list(spec.reward)


class RewardScorer:
    """`needs` is what its functions together require of the set's rows."""

    def __init__(self, spec: SetSpec, pool: RewardPool) -> None:
        self.parts, self._pool = parts_to_call(spec), pool
        needs = [RequiredInputs(), *map(pool.needs, self.parts)]
        self.needs = RequiredInputs(
            max((each.answer for each in needs), key=["nothing", "anything", "comparable"].index),
            tuple(name for each in needs for name in each.columns),
            any(each.whole_group for each in needs),
            tuple(dict.fromkeys(name for each in needs for name in each.fields)),
        )

    async def score(self, batch: Sequence[RewardInputs]) -> list[Score | Failure]:
        """With `needs.whole_group`, the batch must be one group."""
        by_part = await _gather([self._results(part, batch) for part in self.parts])
        return [self._combined(results, len(each.turn_texts)) for each, *results in zip(batch, *by_part, strict=True)]

    async def _results(self, part: RewardPart, batch: Sequence[RewardInputs]) -> list[Result]:
        if not self._pool.needs(part).whole_group:
            return await self._one_by_one(part, batch)
        results = await self._pool.call(part, batch)
        if len(batch) == 1 or not all(isinstance(each, Failure) and each.kind != "unavailable" for each in results):
            return results
        # One reply can make the call fail for its whole group. With the floor for all of them, that reply would go
        # unpunished. So we find those that fail alone, and score the others together again.
        alone = await self._one_by_one(part, batch)
        others = [at for at, result in enumerate(alone) if not isinstance(result, Failure)]
        if len(others) == len(batch):
            return results
        again = await self._pool.call(part, [batch[at] for at in others]) if others else []
        for at, result in zip(others, again, strict=True):
            alone[at] = result
        return alone

    async def _one_by_one(self, part: RewardPart, batch: Sequence[RewardInputs]) -> list[Result]:
        return [result for (result,) in await _gather([self._pool.call(part, [inputs]) for inputs in batch])]

    def _combined(self, results: Sequence[Result], turns: int) -> Score | Failure:
        terms, numbers, failures = [], dict[str, float](), []
        for part, result in zip(self.parts, results, strict=True):
            if part is _PARTIAL:  # it must not cost a sample its score
                near = result.reward if isinstance(result, Value) else 0.0
                numbers.setdefault("partial_accuracy", max(near, numbers.get("accuracy", 0.0)))
            elif isinstance(result, Failure):
                failures.append(replace(result, of="the reward" if part.key == "reward" else part.key))
            elif result is not None:
                if part.weight:
                    terms.append(part.weight * result.reward)
                numbers = self._logged(part, result) | numbers
        if failures:  # one part's outage does not excuse a reply that has broken another
            return next((each for each in failures if each.kind != "unavailable"), failures[0])
        if not terms and any(part.weight for part in self.parts):
            return Failure("every part of it returned None, so none applies to this sample", kind="unavailable")
        try:
            score = Score(usable(sum(terms), "the weighted sum of its parts"), numbers, lacks_a_part=None in results)
            for part, result in zip(self.parts, results, strict=True):
                if part.weight and isinstance(result, Value):
                    score = score.with_turn_rewards([part.weight * each for each in result.for_each_turn(turns)])
            return score
        except ValueError as error:
            return Failure(str(error))

    def _logged(self, part: RewardPart, value: Value) -> dict[str, float]:
        """The numbers to log for one part, by name."""
        if part.label is None:  # the function that `reward.name` gives
            has_others = any(other.label and other is not _PARTIAL for other in self.parts)
            return ({part.name.rpartition(":")[2]: value.reward} if has_others else {}) | value.parts
        own = {name if name == "accuracy" else f"{part.label}/{name}": number for name, number in value.parts.items()}
        return {part.label: value.reward} | own


async def _gather(calls: Sequence[Awaitable[T]]) -> list[T]:
    """Most samples need one call, and wrapping it in a task would add much to the controller's cost."""
    return [await calls[0]] if len(calls) == 1 else await asyncio.gather(*calls)
