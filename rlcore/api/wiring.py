"""Putting the controller's parts together around running workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rlcore.algorithms.registry import Algorithm
from rlcore.api.preflight import PlacedModels
from rlcore.api.run_data import RunData, supervised_objective
from rlcore.config.schema import OptimConfig
from rlcore.controller.balance import Balancer
from rlcore.controller.batches import AdvantageEstimation
from rlcore.controller.dynamic_sampling import DynamicSampling
from rlcore.controller.engine_pool import EnginePool
from rlcore.controller.evaluation import Evaluator, greedy_reward, held_out_loss
from rlcore.controller.guard import LogprobGuard, logprob_bound
from rlcore.controller.learner import Learner
from rlcore.controller.phases import Phase, Reinforcement, Supervised
from rlcore.controller.remote_model import RemoteModel
from rlcore.controller.reward import Reward
from rlcore.controller.reward_model import RewardModel
from rlcore.controller.rollouts import Rollouts
from rlcore.controller.source import DataSource, RolloutSource, Source
from rlcore.core.engine import Sampling
from rlcore.core.roles import Role
from rlcore.core.workers import WorkerGroup
from rlcore.monitor.metrics import Metrics
from rlcore.tasks.scorer import Scorer


def remote_models(placed: PlacedModels, workers: WorkerGroup) -> dict[Role, RemoteModel]:
    models = {}
    for role, site in placed.placement.sites.items():
        budget = placed.recipe.train.max_tokens_per_microbatch
        balancer = Balancer(placed.models[role].architecture, site.layout, budget)
        models[role] = RemoteModel(role, workers.subset(site.ranks), balancer, has_own_ranks=site.first_rank > 0)
    return models


class Wiring:
    def __init__(
        self,
        placed: PlacedModels,
        data: RunData,
        workers: WorkerGroup,
        scorer: Scorer | None,
        meanwhile: Callable[[], None],
    ) -> None:
        self._recipe, self._data, self._models = placed.recipe, data, remote_models(placed, workers)
        self.learner = Learner(workers, placed.placement, self._models, LogprobGuard(logprob_bound(placed.recipe)))
        if placed.recipe.generates:
            rollout, chat, learned = placed.recipe.rollout, placed.models["policy"].chat, None
            if "reward" in self._models:
                weight = placed.recipe.reward.model.weight
                learned = RewardModel(self._models["reward"], placed.models["reward"].chat, weight)
            engines, stop_ids = (
                EnginePool(workers, placed.placement),
                frozenset() if rollout.ignore_eos else chat.stop_ids,
            )
            self._rollouts = Rollouts(engines, chat, Reward(scorer, learned), placed.recipe.train.seed, meanwhile)
            self._sampling = Sampling(rollout.max_new_tokens, rollout.temperature, stop_ids, tuple(rollout.stop))

    def phases(self, algorithm: Algorithm) -> list[Phase]:
        steps = self._recipe.train.steps
        assert steps
        return [*([self._warm_up()] if self._recipe.sft.steps else []), self._main_phase(algorithm, steps)]

    def evaluator(self) -> Evaluator:
        sets: dict[str, Callable[[int], Metrics]] = {}
        for name, tasks in self._data.eval_tasks.items():
            sets[name] = partial(greedy_reward, self._rollouts, self._sampling, name, tasks)
        for name, examples in self._data.eval_examples.items():
            sets[name] = partial(held_out_loss, self._models, supervised_objective(self._recipe), examples)
        return Evaluator(sets, self._recipe.eval.every)

    def _warm_up(self) -> Phase:
        sft, train = self._recipe.sft, self._recipe.train
        rows = sft.prompts_per_step or train.prompts_per_step
        train = replace(train, prompts_per_step=rows, minibatches=1, update_epochs=1)
        source = DataSource(self._data.warm_up, train.seed)
        return Supervised(source, train, sft.steps, "sft", OptimConfig(lr=sft.lr), self._models)

    def _main_phase(self, algorithm: Algorithm, steps: int) -> Phase:
        recipe, config = self._recipe, self._recipe.algorithm
        source: Source
        if recipe.is_supervised:
            source = DataSource(self._data.examples, recipe.train.seed)
            return Supervised(source, recipe.train, steps, supervised_objective(recipe), recipe.optim, self._models)
        prompts = recipe.train.prompts_per_step
        source = RolloutSource(self._rollouts, self._data.tasks, prompts, config.group_size, self._sampling)
        if config.dynamic_sampling.enabled:
            source = DynamicSampling(source, config.dynamic_sampling)
        return Reinforcement(
            source, recipe.train, steps, AdvantageEstimation(recipe, algorithm.estimator, self._models)
        )
