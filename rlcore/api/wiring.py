"""Putting the controller's parts together around running workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from rlcore.algorithms.registry import Algorithm
from rlcore.api.preflight import PlacedModels
from rlcore.api.run_data import RunData, supervised_objective
from rlcore.config.schema import OptimConfig
from rlcore.controller.balance import Balancer
from rlcore.controller.batches import AdvantageEstimation
from rlcore.controller.dynamic_sampling import DynamicSampling
from rlcore.controller.engine_pool import EnginePool
from rlcore.controller.engine_relay import EngineRelay
from rlcore.controller.evaluation import Evaluator, SetResult, held_out_loss, sampled_reward
from rlcore.controller.guard import LogprobGuard, logprob_bound
from rlcore.controller.learner import Learner
from rlcore.controller.phases import Phase, Reinforcement, Supervised
from rlcore.controller.remote_model import RemoteModel
from rlcore.controller.reward_model import RewardModel
from rlcore.controller.rollouts import Rollouts
from rlcore.controller.source import DataSource, RolloutSource, Source
from rlcore.core.roles import Role
from rlcore.core.workers import WorkerGroup
from rlcore.tasks.data.order import Mix, Order
from rlcore.tasks.data.pass_rates import PassRates


def remote_models(placed: PlacedModels, workers: WorkerGroup) -> dict[Role, RemoteModel]:
    models = {}
    for role, site in placed.placement.sites.items():
        budget = placed.recipe.train.max_tokens_per_microbatch
        balancer = Balancer(placed.models[role].architecture, site.layout, budget)
        models[role] = RemoteModel(role, workers.subset(site.ranks), balancer, has_own_ranks=site.first_rank > 0)
    return models


class Wiring:
    def __init__(
        self, placed: PlacedModels, data: RunData, workers: WorkerGroup, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        self._recipe, self._data, self._models = placed.recipe, data, remote_models(placed, workers)
        self.learner = Learner(workers, placed.placement, self._models, LogprobGuard(logprob_bound(placed.recipe)))
        self._placed, self._workers, self._meanwhile = placed, workers, meanwhile

    @cached_property
    def rollouts(self) -> Rollouts:
        placed, learned = self._placed, None
        if "reward" in self._models:
            learned = RewardModel(
                self._models["reward"], placed.models["reward"].chat, self._recipe.reward.model.weight
            )
        return Rollouts(
            self._recipe, EngineRelay(EnginePool(self._workers, placed.placement)), learned, self._meanwhile
        )

    def phases(self, algorithm: Algorithm) -> list[Phase]:
        steps = self._recipe.train.steps
        assert steps
        return [*([self._warm_up()] if self._recipe.sft.steps else []), self._main_phase(algorithm, steps)]

    def evaluator(self) -> Evaluator:
        sets: dict[str, Callable[[], SetResult]] = {}
        for name, tasks in self._data.eval_tasks.items():
            sets[name] = partial(sampled_reward, self.rollouts, tasks)
        for name, examples in self._data.eval_examples.items():
            sets[name] = partial(held_out_loss, self._models, supervised_objective(self._recipe), examples)
        return Evaluator(sets, self._recipe.eval.every)

    def _warm_up(self) -> Phase:
        sft, train = self._recipe.sft, self._recipe.train
        rows = sft.prompts_per_step or train.prompts_per_step
        train = replace(train, prompts_per_step=rows, minibatches=1, update_epochs=1)
        examples = self._data.warm_up
        assert examples
        source = DataSource(Mix({"sft": Order(len(examples), train.seed)}, {"sft": 1}), {"sft": examples})
        return Supervised(source, train, sft.steps, "sft", OptimConfig(lr=sft.lr), self._models)

    def _main_phase(self, algorithm: Algorithm, steps: int) -> Phase:
        recipe, config = self._recipe, self._recipe.algorithm
        source: Source
        if recipe.is_supervised:
            source = DataSource(self._mix(), self._data.examples)
            return Supervised(source, recipe.train, steps, supervised_objective(recipe), recipe.optim, self._models)
        source = RolloutSource(self._mix(), self._data.tasks, self.rollouts)
        if config.dynamic_sampling.enabled:
            source = DynamicSampling(source, config.dynamic_sampling)
        return Reinforcement(
            source, recipe.train, steps, AdvantageEstimation(recipe, algorithm.estimator, self._models)
        )

    def _mix(self) -> Mix:
        config, orders = self._recipe.data, {}
        for number, (name, rows) in enumerate(self._data.training.items()):
            course = config.curriculum
            rates = PassRates(len(rows), course.window, course.revisit) if course.name == "pass_rate" else None
            orders[name] = Order(len(rows), self._recipe.train.seed, config.shuffle, rows.difficulties, rates, number)
        return Mix(orders, self._data.weights(self._recipe))
