"""From a source's groups to the batch that an objective needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from rlcore.algorithms.advantages import with_advantages
from rlcore.algorithms.formula import Formula
from rlcore.algorithms.kl import adapted
from rlcore.algorithms.shaping import shaped_batch
from rlcore.config.schema import Recipe
from rlcore.core.batch import TrainGroup, TrainSample, annotated, samples_of
from rlcore.core.roles import Role
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics
from rlcore.run.remote_model import RemoteModel

Models = Mapping[Role, RemoteModel]
_FIELDS: dict[Role, str] = {"critic": "values", "reference": "reference_logprobs", "policy": "old_logprobs"}


def supervised_batch(groups: Sequence[Group], models: Models, *, pairs: bool) -> list[TrainGroup]:
    keys = count()
    batch = [
        TrainGroup(group.prompt_ids, tuple(TrainSample(next(keys), each.trajectory) for each in group.samples), pairs)
        for group in groups
    ]
    return _with_outputs(batch, models, ["reference"]) if pairs else batch


@dataclass
class AdvantageEstimation:
    recipe: Recipe
    estimator: Formula
    models: Models
    kl_coef: float = field(init=False)  # of the KL in the reward

    def __post_init__(self) -> None:
        self.kl_coef = self.recipe.algorithm.kl_coef if self.recipe.algorithm.kl_in == "reward" else 0.0

    def __call__(
        self, groups: Sequence[Group], version: int, *, policy_is_frozen: bool
    ) -> tuple[list[TrainGroup], Metrics]:
        config = self.recipe.algorithm
        batch, rewards = shaped_batch(groups, config, self.recipe.rollout.max_new_tokens)
        if not batch:
            return batch, {}
        roles = [role for role in _FIELDS if role in self.models and (role != "policy" or self.kl_coef)]
        batch = _with_outputs(batch, self.models, roles)
        batch, metrics = with_advantages(batch, rewards, self.estimator, config, self.kl_coef)
        if self.kl_coef and not policy_is_frozen:
            self.kl_coef = adapted(self.kl_coef, metrics["actor/reply_kl"], len(rewards), config)
        return _with_stale_marked(batch, version), metrics | {"actor/shaped_reward": sum(rewards) / len(rewards)}


def _with_stale_marked(batch: list[TrainGroup], version: int) -> list[TrainGroup]:
    stale = {each.key: each.trajectory.mask & (each.trajectory.versions != version) for each in samples_of(batch)}
    return annotated(batch, "stale", stale) if any(own.any() for own in stale.values()) else batch


def _with_outputs(batch: list[TrainGroup], models: Models, roles: Sequence[Role]) -> list[TrainGroup]:
    running = {role: models[role].forward(batch) for role in roles}  # a critic on its own ranks works meanwhile
    for role, outputs in running.items():
        batch = annotated(batch, _FIELDS[role], outputs.result())
    return batch
