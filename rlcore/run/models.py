"""The controller's handles on the Megatron models. Each splits a batch over its ranks, and combines their answers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, groupby
from operator import itemgetter, not_
from typing import Any, Generic, TypeVar

import numpy as np

from rlcore.algorithms.objectives import needs_advantages
from rlcore.chat.format import ChatFormat, Message
from rlcore.config.schema import Recipe
from rlcore.core.batch import (
    Columns,
    Counts,
    LossReport,
    Share,
    TeacherReport,
    TrainGroup,
    TrainSample,
    over_whole_vocabulary,
)
from rlcore.core.errors import UserError, first_line
from rlcore.core.forest import shared_length
from rlcore.core.layout import Layout
from rlcore.core.parts import whole_outputs
from rlcore.core.roles import Kind, ObjectiveName, Role, kind_of, spec_of
from rlcore.core.teacher_states import joined_states
from rlcore.core.trajectory import TokenIds, TokenValues, Trajectory
from rlcore.core.workers import Future, Worker, WorkerGroup
from rlcore.families.architecture import Architecture
from rlcore.planning.saturation import enough_tokens
from rlcore.rewards.results import MAX_REWARD, Failure
from rlcore.run.ahead import PassesAhead
from rlcore.run.balance import Balancer
from rlcore.run.resolve import PlacedModels

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ready(Generic[Result]):
    """A future that has its result already."""

    value: Result

    def result(self) -> Result:
        return self.value


@dataclass(frozen=True)
class _Combined(Generic[Result]):
    """A future whose result is made of the ranks' answers."""

    answers: Future[Any]
    combine: Callable[[Any], Result]

    def result(self) -> Result:
        return self.combine(self.answers.result())


@dataclass
class RemoteModel:
    role: Role
    ranks: WorkerGroup
    balancer: Balancer
    has_own_ranks: bool = False
    needs_advantages: bool = False  # without them, a group gives its reinforcement loss no gradient
    backward_cost: int = 2  # in forward passes; with LoRA, the weights' own gradients are not computed
    sets: tuple[str, ...] = ()  # the task sets for which it stands in for the recipe's own model of its kind
    keeps_states: bool = False  # it is a teacher for the exact KL
    flops: int = 0  # of all its passes so far, without recomputation
    ahead: PassesAhead = field(default_factory=PassesAhead)

    def forward(self, groups: Sequence[TrainGroup], columns: Sequence[str] = ()) -> Future[dict[int, TokenValues]]:
        """Each sample's log-probs or values, by its key. With some of `POLICY_COLUMNS`, those: [tokens, columns]."""
        if not groups:
            return Ready({})
        shares = self._shares(groups)
        if columns:
            call = self.ranks.call_each(Worker.policy_columns, self._by_rank(shares), columns)
        else:
            call = self.ranks.call_each(Worker.forward, self._by_rank(shares), self.role)
        self._count_flops(shares)
        return _Combined(self._begun(call), whole_outputs)

    def columns(self, groups: Sequence[TrainGroup], of_policy: Sequence[str] = ()) -> Future[Columns]:
        """What its pass adds to a batch: its role's column, or for the policy those of `of_policy`."""
        if not groups:
            return Ready({})
        if of_policy:
            return _Combined(self.forward(groups, of_policy), partial(_split_columns, of_policy))
        if not self.keeps_states:
            return _Combined(self.forward(groups), lambda outputs: {str(spec_of(self.role).column): outputs})
        shares = self._shares(groups)
        call = self.ranks.call_each(Worker.teach, self._by_rank(shares), self.role)
        self._count_flops(shares)
        return _Combined(self._begun(call), _teachers_columns)

    def drop_batch(self) -> None:
        """When the step ends, or a new batch replaces its last one."""
        self.ahead.end()
        if self.keeps_states:
            self.ranks.call_all(Worker.release_states).result()

    def compute_loss(self, groups: Sequence[TrainGroup], objective: ObjectiveName) -> list[LossReport]:
        shares = self._shares(groups)
        call = self.ranks.call_each(Worker.compute_loss, self._by_rank(shares), objective)
        self._count_flops(shares)
        return call.result()

    def compute_gradients(self, groups: Sequence[TrainGroup], objective: ObjectiveName) -> Future[list[LossReport]]:
        may_skip = self.needs_advantages and objective == "reinforcement"
        inert = [may_skip and not group.has_advantages for group in groups]
        shares = self._shares(list(compress(groups, map(not_, inert))))
        if any(inert):  # they still count in the denominator and in the metrics
            extras, totals = self._shares(list(compress(groups, inert))), Counts.of(groups)
            shares = [
                Share(own.microbatches, totals, extra.microbatches) for own, extra in zip(shares, extras, strict=True)
            ]
        call = self.ranks.call_each(Worker.compute_gradients, self._by_rank(shares), objective)
        self._count_flops(shares, self.backward_cost)
        return self._begun(call)

    def apply_gradients(self, lr: float) -> Future[float]:
        """The gradient's norm."""
        norms = self._begun(self.ranks.call_all(Worker.apply_gradients, lr, self.role))
        return _Combined(norms, itemgetter(0))

    def _shares(self, groups: Sequence[TrainGroup]) -> list[Share]:
        """One for each DP rank."""
        if self.role != "policy":  # only the policy follows the engine's choices
            groups = over_whole_vocabulary(groups, keep_routes=False)
        return self.balancer.shares(groups)

    def _count_flops(self, shares: list[Share], backward_cost: int = 0) -> None:
        """It lays out every pack once more, so it is called when the ranks have begun their work."""
        for share in shares:
            self.flops += (1 + backward_cost) * sum(map(self.balancer.flops, share.microbatches))
            self.flops += sum(map(self.balancer.flops, share.inert or []))

    def _by_rank(self, shares: list[Share]) -> list[Share]:
        """The TP and PP ranks of one DP rank get the same object, so the launcher stores it once."""
        layout = self.balancer.layout
        return [shares[layout.coordinates(rank).dp] for rank in range(layout.world_size)]

    def _begun(self, call: Future[Result]) -> Future[Result]:
        """On its own ranks it works while the caller goes on. On shared ones, its failure would hang a later call."""
        return call if self.has_own_ranks else Ready(call.result())


Models = Mapping[Role, RemoteModel]


def _split_columns(names: Sequence[str], outputs: dict[int, TokenValues]) -> Columns:
    return {name: {key: own[:, number].copy() for key, own in outputs.items()} for number, name in enumerate(names)}


def _teachers_columns(reports: list[TeacherReport]) -> Columns:
    return {
        "teacher_logprobs": whole_outputs(each.outputs for each in reports),
        "teacher_states": joined_states(each.states for each in reports),
    }


def balancer_for(recipe: Recipe, model: Architecture, layout: Layout, device_kind: str) -> Balancer:
    """`recipe` is resolved, so it has a dtype and a size for its micro-batches."""
    assert recipe.train.max_tokens_per_microbatch
    enough = enough_tokens(device_kind, 4 if recipe.model.dtype == "float32" else 2, layout)
    return Balancer(model, layout, recipe.train.max_tokens_per_microbatch, enough)


def remote_models(placed: PlacedModels, workers: WorkerGroup) -> dict[Role, RemoteModel]:
    recipe, models = placed.recipe, {}
    for role, site in placed.placement.sites.items():
        files = placed.models[role]
        balancer = balancer_for(recipe, files.architecture, site.layout, placed.device_kind)
        ranks, backward_cost = workers.subset(site.ranks), 1 if role == "policy" and files.lora else 2
        sets = side.sets if (side := recipe.side_models.get(role)) else ()
        keeps_states = recipe.algorithm.has_exact_kl and kind_of(role) == "teacher"
        models[role] = RemoteModel(
            role, ranks, balancer, site.first_rank > 0, needs_advantages(recipe), backward_cost, sets, keeps_states
        )
    return models


def own_ranks_first(roles: Iterable[Role], models: Models) -> list[Role]:
    """The order in which to start passes, so that the models on ranks of their own work during the others'."""
    return sorted(roles, key=lambda role: (not models[role].has_own_ranks, role == "policy"))


def dealt(groups: Sequence[TrainGroup], models: Models, kind: Kind) -> dict[Role, list[TrainGroup]]:
    """The groups that each model of a kind reads: those of its sets. The recipe's own takes the rest."""
    shares: dict[Role, list[TrainGroup]] = {role: [] for role in models if kind_of(role) == kind}
    roles = {name: role for role in shares for name in models[role].sets}
    for group in groups:
        name = group.samples[0].task_set
        if (role := roles.get(name, kind)) not in shares:  # from a store, or from a checkpoint of another recipe
            raise UserError(
                f"a group belongs to the set {name}, for which this recipe has no {kind}; "
                f"add data.sets.{name} with its {kind}.path"
            )
        shares[role].append(group)
    return shares


@dataclass(frozen=True)
class RewardModel:
    """A learned reward: a sequence classifier reads each finished chat."""

    model: RemoteModel
    chat: ChatFormat  # its own: it need not share the policy's tokenizer
    weight: float

    def score(self, chats: Sequence[list[Message]]) -> list[float | Failure]:
        """Neighbours with the same prompt share its computation."""
        encoded = [self._encode(messages) for messages in chats]
        readable = {key: ids for key, ids in enumerate(encoded) if not isinstance(ids, Failure)}
        siblings = groupby(readable, key=lambda key: chats[key][:-1])
        groups = [group for _, keys in siblings for group in _sharing({key: readable[key] for key in keys})]
        values = self.model.forward(groups).result()
        return [ids if isinstance(ids, Failure) else _finite(float(values[key][-1])) for key, ids in enumerate(encoded)]

    def _encode(self, messages: list[Message]) -> TokenIds | Failure:
        architecture = self.model.balancer.model
        try:
            ids = self.chat.encode_finished(messages)
        except Exception as error:  # a template can raise anything
            return Failure(f"the reward model's chat template failed: {first_line(error)}")
        if len(ids) > architecture.context:
            return Failure(f"the chat has {len(ids)} tokens, over the reward model's {architecture.context}")
        if ids.max(initial=0) >= architecture.vocab:
            return Failure(f"the chat has token {ids.max()}, which is outside the reward model's vocabulary")
        # transformers reads the score at the last token that is not padding, even where the template wrote that.
        (real,) = np.nonzero(ids != architecture.padding_id)
        return ids[: real[-1] + 1] if len(real) else Failure("the chat has no tokens for the reward model")


def _sharing(sequences: dict[int, TokenIds]) -> list[TrainGroup]:
    first = next(iter(sequences.values()))
    shared = min(shared_length(first, ids) for ids in sequences.values())
    if not shared:
        return [group for key, ids in sequences.items() for group in _sharing({key: ids})]
    samples = []
    for key, ids in sequences.items():
        rest = np.append(ids[shared:], np.int32(0))  # a token's value comes from the position before it
        samples.append(TrainSample(key, Trajectory.given(rest, np.arange(len(rest)) == len(rest) - 1)))
    return [TrainGroup(first[:shared], tuple(samples))]


def _finite(score: float) -> float | Failure:
    return score if abs(score) <= MAX_REWARD else Failure(f"the reward model's score is {score}")
