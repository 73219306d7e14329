"""Putting the controller's parts together around running workers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from rlcore.algorithms.objectives import needs_advantages
from rlcore.algorithms.registry import Algorithm
from rlcore.config.schema.learning import OptimConfig
from rlcore.core.roles import Role
from rlcore.core.workers import WorkerGroup
from rlcore.data.order import Mix, Order
from rlcore.rollout.engine_pool import EnginePool
from rlcore.rollout.engine_relay import EngineRelay
from rlcore.rollout.failures import Floors
from rlcore.rollout.rollouts import Rollouts
from rlcore.rollout.source import DataSource, Source
from rlcore.run.balance import Balancer
from rlcore.run.batches import AdvantageEstimation
from rlcore.run.data import RunData, supervised_objective
from rlcore.run.evaluation import Evaluator, SetResult, held_out_loss, sampled_reward
from rlcore.run.guard import LogprobGuard, logprob_bound
from rlcore.run.learner import Learner
from rlcore.run.phases import Exploration, Phase, Reinforcement, Supervised
from rlcore.run.remote_model import RemoteModel
from rlcore.run.resolve import PlacedModels
from rlcore.run.reward_model import RewardModel

_ENOUGH_ON_CPUS = 1024  # tokens: larger fp32 products are no faster, and their activations crowd the caches


def remote_models(placed: PlacedModels, workers: WorkerGroup) -> dict[Role, RemoteModel]:
    models = {}
    enough = _ENOUGH_ON_CPUS if (placed.device_kind, placed.recipe.model.dtype) == ("cpu", "float32") else math.inf
    for role, site in placed.placement.sites.items():
        budget = placed.recipe.train.max_tokens_per_microbatch
        balancer = Balancer(placed.models[role].architecture, site.layout, budget, enough)
        backward_cost = 1 if role == "policy" and placed.models[role].lora else 2
        ranks, may_skip = workers.subset(site.ranks), needs_advantages(placed.recipe)
        models[role] = RemoteModel(role, ranks, balancer, site.first_rank > 0, may_skip, backward_cost)
    return models


class Wiring:
    def __init__(
        self, placed: PlacedModels, data: RunData, workers: WorkerGroup, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        self.recipe, self.data, self._models = placed.recipe, data, remote_models(placed, workers)
        self._placed, self.meanwhile, placement = placed, meanwhile, placed.placement
        self.floors = Floors()
        self._relay = EngineRelay(EnginePool(workers, placement)) if placement.replicas else None
        is_corrected = not self._relay and self.recipe.algorithm.behave_imp_weight_cap
        guard = LogprobGuard(math.inf if is_corrected else logprob_bound(self.recipe), only_warns=not self._relay)
        self.learner = Learner(workers, placement, self._models, guard, self._relay, self.recipe.trains)

    @cached_property
    def rollouts(self) -> Rollouts:
        placed, learned = self._placed, None
        if "reward" in self._models:
            learned = RewardModel(self._models["reward"], placed.models["reward"].chat, self.recipe.reward.model.weight)
        assert self._relay
        return Rollouts(self.recipe, self._relay, learned, self.meanwhile, floors=self.floors)

    def phases(self, algorithm: Algorithm, source: Source) -> list[Phase]:
        steps = self.recipe.train.steps
        assert steps
        return [*([self._warm_up()] if self.recipe.sft.steps else []), self._main_phase(algorithm, source, steps)]

    def evaluator(self) -> Evaluator:
        sets: dict[str, Callable[[], SetResult]] = {}
        for name, tasks in self.data.eval_tasks.items():
            sets[name] = partial(sampled_reward, self.rollouts, tasks)
        for name, examples in self.data.eval_examples.items():
            sets[name] = partial(held_out_loss, self._models, supervised_objective(self.recipe), examples)
        return Evaluator(sets, self.recipe.eval.every)

    def _warm_up(self) -> Phase:
        sft, train = self.recipe.sft, self.recipe.train
        rows = sft.prompts_per_step or train.prompts_per_step
        train = replace(train, prompts_per_step=rows, minibatches=1, update_epochs=1)
        examples = self.data.warm_up
        assert examples
        source = DataSource(Mix({"sft": Order(len(examples), train.seed)}, {"sft": 1}), {"sft": examples})
        return Supervised(source, train, sft.steps, "sft", OptimConfig(lr=sft.lr), self._models)

    def _main_phase(self, algorithm: Algorithm, source: Source, steps: int) -> Phase:
        recipe = self.recipe
        if recipe.is_supervised:
            return Supervised(source, recipe.train, steps, supervised_objective(recipe), recipe.optim, self._models)
        if not recipe.trains:
            return Exploration(source, recipe.train, steps)
        return Reinforcement(
            source, recipe.train, steps, AdvantageEstimation(recipe, algorithm.estimator, self._models)
        )
