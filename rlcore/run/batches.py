"""From a step's groups to its batch: the models' passes over them, and the advantages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import numpy as np

from rlcore.algorithms.advantages import with_advantages
from rlcore.algorithms.estimators import COLUMNS
from rlcore.algorithms.kl import adapted
from rlcore.algorithms.registry import Algorithm
from rlcore.algorithms.sample_inputs import require_rows
from rlcore.algorithms.shaping import is_trained_on, shaped_batch
from rlcore.config.schema.learning import AlgorithmConfig
from rlcore.core.batch import (
    POLICY_COLUMNS,
    TrainGroup,
    TrainSample,
    annotated,
    over_whole_vocabulary,
    samples_of,
    with_columns,
)
from rlcore.core.errors import UserError
from rlcore.core.roles import Role, kind_of, spec_of
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics, staleness_metrics
from rlcore.rollout.source import State
from rlcore.run.models import Models, dealt, own_ranks_first
from rlcore.run.route_choice import replayed_ratio, with_routes


def as_batch(groups: Sequence[Group], *, pairs: bool = False) -> list[TrainGroup]:
    """All of their samples, numbered in order."""
    keys = count()
    return [
        TrainGroup(
            group.prompt_ids,
            tuple(TrainSample(next(keys), each.trajectory, task_set=group.task_set) for each in group.samples),
            pairs,
        )
        for group in groups
    ]


def supervised_batch(groups: Sequence[Group], models: Models, objective: Literal["sft", "dpo"]) -> list[TrainGroup]:
    if objective == "sft":  # sampled replies have supports, and this loss is over the whole vocabulary
        return over_whole_vocabulary(as_batch(groups), keep_routes=False)
    return _with_outputs(as_batch(groups, pairs=True), models, ["reference"])


@dataclass
class AdvantageEstimator:
    """It makes the batch of a reinforcement step, and keeps the coefficient of a KL in the reward, which may adapt."""

    config: AlgorithmConfig
    max_new_tokens: int
    algorithm: Algorithm
    models: Models
    replays_routing: bool = False
    minibatches: int = 1
    kl_coef: float = field(init=False)

    def __post_init__(self) -> None:
        self.kl_coef = self.config.kl_coef if self.config.kl_in == "reward" else 0.0

    def batch(
        self, groups: Sequence[Group], version: int, *, policy_is_frozen: bool, given: Sequence[Any] | None = None
    ) -> tuple[list[TrainGroup], Metrics]:
        """`given` replaces the estimator's result: for each sample that is trained on, a number or one per token."""
        if given is not None and (lost := self._keys_that_shape_advantages()):
            raise UserError(
                f"batch() was given advantages, so {', '.join(lost)} would not reach them; switch that off, or let "
                "batch() compute the advantages"
            )
        require_rows(
            groups,
            self.algorithm.reader_of_rows,
            "the batch",
            "every group must come from a run whose function takes `row`",
        )
        batch, rewards = shaped_batch(groups, self.config, self.max_new_tokens)
        metrics = staleness_metrics(groups, version)
        if not batch:
            return batch, metrics
        for model in self.models.values():
            model.drop_batch()
        batch = with_routes(batch)
        if self.replays_routing:
            metrics["actor/replayed_ratio"] = replayed_ratio(batch)
        # The policy has a pass this early only if something asks for it. That pass then gives the old log-probs.
        asked = self._asked_for(is_estimated=given is None)
        columns = self._policy_columns(batch, asked)
        roles = [role for role in self.models if spec_of(role).column and (role != "policy" or columns)]
        late = [role for role in roles if kind_of(role) == "teacher" and "teacher_logprobs" not in asked]
        if not policy_is_frozen:  # else no loss is computed, and only the loss needs them
            late = self._start_ahead(batch, late)
        batch = _with_outputs(batch, self.models, [role for role in roles if role not in late], columns)
        origins = [
            (group, sample) for group in groups for sample in group.samples if is_trained_on(sample, self.config)
        ]
        batch, own = with_advantages(batch, rewards, self.algorithm, self.config, self.kl_coef, given, origins)
        for column in columns[1:]:  # the ranks get only what their loss reads
            if not (
                column in self.algorithm.policy_loss.inputs if column == "old_entropy" else self.config.has_sampled_kl
            ):
                batch = annotated(batch, column, dict.fromkeys(range(len(rewards))))
        if self.kl_coef and not policy_is_frozen:
            self.kl_coef = adapted(self.kl_coef, own["actor/reply_kl"], len(rewards), self.config)
        if self.config.learns_from_rewards:
            metrics["actor/shaped_reward"] = sum(rewards) / len(rewards)
        return _with_stale_marked(batch, version), metrics | own

    def _asked_for(self, *, is_estimated: bool) -> set[str]:
        """The inputs of the functions of the whole batch."""
        called = [self.algorithm.statistics, self.algorithm.estimator if is_estimated else None]
        names = {name for each in called if each for name in each.inputs}
        if "advantages" in names and self.config.has_sampled_kl:  # it is a part of them
            names |= {"full_logprobs", "teacher_logprobs"}
        return names

    def _start_ahead(self, batch: list[TrainGroup], teachers: list[Role]) -> list[Role]:
        """Those on ranks of their own begin their passes, a mini-batch at a time. Returns them."""
        apart = [role for role in teachers if self.models[role].has_own_ranks]
        for part in np.array_split(range(len(batch)), self.minibatches) if apart else ():
            shares = dealt([batch[index] for index in part], self.models, "teacher")
            for role in apart:
                self.models[role].ahead.add(shares[role], self.models[role].columns(shares[role]))
        return apart

    def _policy_columns(self, batch: list[TrainGroup], asked: set[str]) -> list[str]:
        """Those of `POLICY_COLUMNS` that are needed before the update."""
        needed = set(map(COLUMNS.get, asked)) & set(POLICY_COLUMNS)
        needed |= {"old_entropy"} & set(self.algorithm.policy_loss.inputs)
        needed |= {"full_logprobs"} if self.kl_coef else set()
        if not needed:
            return []
        needed |= {"full_logprobs"} if self.config.has_sampled_kl else set()
        if not any(each.trajectory.support for each in samples_of(batch)):  # then they are the old log-probs
            needed.discard("full_logprobs")
        return [column for column in POLICY_COLUMNS if column in needed or column == "old_logprobs"]

    def _keys_that_shape_advantages(self) -> list[str]:
        config = self.config
        is_on = {
            "kl_in": self.kl_coef,
            "overlong_penalty": config.overlong_penalty,
            "reward_scale": config.reward_scale != 1,
            "reward_clip": config.reward_clip,
            "whiten": config.whiten,
        }
        return [f"algorithm.{key}={str(getattr(config, key)).lower()}" for key in is_on if is_on[key]]

    def state(self) -> State:
        return {"kl_coef": {"first": self.config.kl_coef, "now": self.kl_coef}}

    def restore(self, state: State) -> None:
        kl = state.get("kl_coef")
        if self.config.kl_target and kl and kl["now"] and kl["first"] == self.config.kl_coef:  # else it was edited
            self.kl_coef = kl["now"]


def _with_stale_marked(batch: list[TrainGroup], version: int) -> list[TrainGroup]:
    stale = {each.key: each.trajectory.mask & (each.trajectory.versions != version) for each in samples_of(batch)}
    return annotated(batch, "stale", stale) if any(own.any() for own in stale.values()) else batch


def _with_outputs(
    batch: list[TrainGroup], models: Models, roles: Sequence[Role], of_policy: Sequence[str] = ()
) -> list[TrainGroup]:
    """With each role's column filled, or for the policy those of `of_policy`."""
    shares = {role: groups for kind in set(map(kind_of, roles)) for role, groups in dealt(batch, models, kind).items()}
    running = [
        models[role].columns(shares[role], of_policy if role == "policy" else ())
        for role in own_ranks_first(roles, models)
    ]
    for columns in running:
        batch = with_columns(batch, columns.result())
    return batch
