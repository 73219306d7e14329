"""The chain of sources behind a run's main phase: data, rollouts or a store; then storing; then replay."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from rlcore.buffer.replay import ReplayQueue
from rlcore.buffer.store import Store
from rlcore.core.stop import StopRequest
from rlcore.data.order import Mix, Order, PassRates
from rlcore.monitor.console import say
from rlcore.rollout.admission import GroupQueue
from rlcore.rollout.async_source import AsyncSource
from rlcore.rollout.draws import Draws
from rlcore.rollout.dynamic_sampling import DynamicSampling, GroupFilter
from rlcore.rollout.source import DataSource, RolloutSource, Source
from rlcore.run.folder import RunFolder
from rlcore.run.replay_source import ReplaySource
from rlcore.run.store_sources import StoredSource, StoringSource
from rlcore.run.wiring import Wiring


@dataclass(frozen=True)
class Sources:
    parts: Wiring
    store: Store | None
    replay: ReplayQueue | None
    folder: RunFolder
    stop: StopRequest
    cleanup: ExitStack

    def main(self) -> Source:
        recipe = self.parts.recipe
        if recipe.is_supervised:
            return DataSource(self._mix(recipe.train.seed), self.parts.data.examples)
        source = self._new_groups()
        return ReplaySource(source, self.replay.empty_copy(), recipe.new_per_step) if self.replay else source

    def _new_groups(self) -> Source:
        recipe, store = self.parts.recipe, self.store
        if not store:
            return self._rollouts(recipe.train.seed)
        if recipe.run.mode == "train":
            return StoredSource(store, recipe.buffer, self.parts.meanwhile)
        run, seed = self.folder.identity(), recipe.train.seed
        free_seed = store.claim_seed(seed, run)
        if free_seed != seed and not recipe.trains:
            say(f"seed    {free_seed}, since another run has written to this store with train.seed={seed}")
            seed = free_seed
        return StoringSource(store, self._rollouts(seed), run)

    def _rollouts(self, seed: int) -> Source:
        recipe, sampling = self.parts.recipe, self.parts.recipe.algorithm.dynamic_sampling
        rollouts = self.parts.rollouts
        rollouts.seed = seed
        draws = Draws(self._mix(seed), self.parts.data.tasks, recipe.reward.pass_score)
        keep = GroupFilter(sampling) if sampling.enabled else None
        if recipe.rollout.max_staleness and recipe.trains:
            queue = GroupQueue(recipe.rollout.max_staleness, recipe.new_per_step, recipe.buffer.capacity)
            return self.cleanup.enter_context(closing(AsyncSource(draws, rollouts, queue, keep, self.stop)))
        source = RolloutSource(draws, rollouts)
        return DynamicSampling(source, keep) if keep else source

    def _mix(self, seed: int) -> Mix:
        recipe, data, orders = self.parts.recipe, self.parts.data, {}
        course = recipe.data.curriculum
        for number, (name, rows) in enumerate(data.training.items()):
            rates = PassRates(len(rows), course.window, course.revisit) if course.name == "pass_rate" else None
            orders[name] = Order(len(rows), seed, recipe.data.shuffle, rows.difficulties, rates, number)
        return Mix(orders, data.weights(recipe))
