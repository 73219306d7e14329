"""The controller's handle on one role's model: it splits each batch over the ranks, and combines their answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import not_
from typing import Generic, TypeVar

from rlcore.core.batch import Counts, LossReport, Share, TrainGroup
from rlcore.core.roles import ObjectiveName, Role
from rlcore.core.trajectory import TokenValues
from rlcore.core.workers import Future, Worker, WorkerGroup
from rlcore.run.balance import Balancer

Result = TypeVar("Result")


@dataclass(frozen=True)
class Later(Generic[Result]):
    result: Callable[[], Result]


@dataclass
class RemoteModel:
    role: Role
    ranks: WorkerGroup
    balancer: Balancer
    has_own_ranks: bool = False
    needs_advantages: bool = False  # without them, a group gives its reinforcement loss no gradient
    backward_cost: int = 2  # in forward passes; with LoRA, the weights' own gradients are not computed
    flops: int = 0  # of all its passes so far, without recomputation

    def forward(self, groups: Sequence[TrainGroup]) -> Future[dict[int, TokenValues]]:
        """Each sample's log-probs or values, by its key."""
        if not groups:
            return Later(dict)
        answers = self._begun(self.ranks.call_each(Worker.forward, self._shares(groups), self.role))
        return Later(lambda: {key: values for answer in answers.result() for key, values in answer.items()})

    def compute_loss(self, groups: Sequence[TrainGroup], objective: ObjectiveName) -> list[LossReport]:
        return self.ranks.call_each(Worker.compute_loss, self._shares(groups), objective).result()

    def compute_gradients(self, groups: Sequence[TrainGroup], objective: ObjectiveName) -> Future[list[LossReport]]:
        may_skip = self.needs_advantages and objective == "reinforcement"
        inert = [may_skip and not group.has_advantages for group in groups]
        shares = self._shares(list(compress(groups, map(not_, inert))), self.backward_cost)
        if any(inert):  # they still count in the denominator and in the metrics
            extras, totals = self._shares(list(compress(groups, inert))), Counts.of(groups)
            shares = [
                Share(own.microbatches, totals, extra.microbatches) for own, extra in zip(shares, extras, strict=True)
            ]
        return self._begun(self.ranks.call_each(Worker.compute_gradients, shares, objective))

    def apply_gradients(self, lr: float) -> Future[float]:
        """The gradient's norm."""
        norms = self._begun(self.ranks.call_all(Worker.apply_gradients, lr, self.role))
        return Later(lambda: norms.result()[0])

    def _shares(self, groups: Sequence[TrainGroup], backward_cost: int = 0) -> list[Share]:
        shares, layout = self.balancer.shares(groups), self.balancer.layout
        pieces = (piece for share in shares for batch in share.microbatches for piece in batch)
        self.flops += (1 + backward_cost) * sum(map(self.balancer.cost, pieces))
        return [shares[layout.coordinates(rank).dp] for rank in range(layout.world_size)]

    def _begun(self, call: Future[Result]) -> Future[Result]:
        """On its own ranks it works while the caller goes on. On shared ones, its failure would hang a later call."""
        if self.has_own_ranks:
            return call
        result = call.result()
        return Later(lambda: result)
