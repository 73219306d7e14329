"""The controller's handle on one role's model: it splits each batch over the ranks, and combines their answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rlcore.controller.balance import Balancer
from rlcore.core.batch import LossReport, TrainGroup
from rlcore.core.roles import ObjectiveName, Role
from rlcore.core.trajectory import TokenValues
from rlcore.core.workers import Future, Worker, WorkerGroup

Result = TypeVar("Result")


@dataclass(frozen=True)
class Later(Generic[Result]):
    result: Callable[[], Result]


@dataclass(frozen=True)
class RemoteModel:
    role: Role
    ranks: WorkerGroup
    balancer: Balancer
    has_own_ranks: bool = False

    def forward(self, groups: Sequence[TrainGroup]) -> Future[dict[int, TokenValues]]:
        """Each sample's log-probs or values, by its key."""
        if not groups:
            return Later(dict)
        answers = self._begun(self.ranks.call_each(Worker.forward, self.balancer.shares_by_rank(groups), self.role))
        return Later(lambda: {key: values for answer in answers.result() for key, values in answer.items()})

    def compute_loss(self, groups: Sequence[TrainGroup], objective: ObjectiveName) -> list[LossReport]:
        return self.ranks.call_each(Worker.compute_loss, self.balancer.shares_by_rank(groups), objective).result()

    def compute_gradients(self, groups: Sequence[TrainGroup], objective: ObjectiveName) -> Future[list[LossReport]]:
        shares = self.balancer.shares_by_rank(groups)
        return self._begun(self.ranks.call_each(Worker.compute_gradients, shares, objective))

    def apply_gradients(self, lr: float) -> Future[float]:
        """The gradient's norm."""
        norms = self._begun(self.ranks.call_all(Worker.apply_gradients, lr, self.role))
        return Later(lambda: norms.result()[0])

    def _begun(self, call: Future[Result]) -> Future[Result]:
        """On its own ranks it works while the caller goes on. On shared ones, its failure would hang a later call."""
        if self.has_own_ranks:
            return call
        result = call.result()
        return Later(lambda: result)
