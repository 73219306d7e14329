"""How the controller reaches the ranks, whatever launched them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from rlcore.core.batch import LossReport, Share
from rlcore.core.engine import Engine
from rlcore.core.roles import ObjectiveName, Role
from rlcore.core.trajectory import TokenValues

# Longer than any of `run.deadline`, which can name the rank that a collective waits for. A dead peer ends it at once.
COLLECTIVE_TIMEOUT = timedelta(days=7)

P = ParamSpec("P")
Argument = TypeVar("Argument")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Worker(Engine, Protocol):
    """One rank: a shard of each Megatron model, a shard of an engine replica, or both. It answers those calls only.

    Of the ranks that get the same share of a batch, one returns the result and the others an empty one.
    """

    def sync_weights(self, version: int) -> None:
        """Stream the policy's weights into every engine replica."""

    def forward(self, share: Share, role: Role) -> dict[int, TokenValues]:
        """Each sample's token log-probs, or values, under a role's model, by the sample's key."""

    def layer_outputs(self, share: Share) -> dict[int, TokenValues]:
        """The policy's hidden states [tokens, hidden] for one micro-batch, by the number of layers passed."""

    def compute_loss(self, share: Share, objective: ObjectiveName) -> LossReport:
        """Run forward only."""

    def compute_gradients(self, share: Share, objective: ObjectiveName = "reinforcement") -> LossReport:
        """Run forward and backward."""

    def apply_gradients(self, lr: float, role: Role = "policy") -> float:
        """Clip and step, unless the gradient is not finite. Returns its norm before clipping."""

    def start_afresh(self) -> None:
        """Go on as if the run began with today's policy: it becomes the reference, and its optimizer forgets."""

    def load_policy(self, source: Any) -> None:
        """Replace the weights of a policy that is not trained by those of a `Pretrained` of the same architecture."""

    def save_policy(self, folder: Path) -> None:
        """Write the policy as a Hugging Face folder."""

    def begin_saving(self, folder: Path, roles: Sequence[Role], in_background: bool) -> None:
        """Write this rank's part of those roles, as they are now, into a checkpoint's folder."""

    def is_saved(self) -> bool:
        """`end_saving` would not wait."""

    def end_saving(self) -> Any:
        """Wait, and return each role's `DataFile`, or the `OSError` that prevented them."""

    def load_state(self, folder: Path, roles: Sequence[Role]) -> None:
        """Take those roles from a checkpoint of any layout."""

    def start_trace(self) -> None:
        """Record all that this rank does, until `save_trace`."""

    def save_trace(self, folder: Path) -> None: ...

    def peak_flops(self) -> float:
        """Per second, of this rank's device in the run's dtype."""

    def peak_memory(self) -> int:
        """In bytes: allocated memory on a GPU, resident memory on a CPU."""

    def close(self) -> None:
        """Give back all memory and process groups, so that the process can host another worker. No call may follow."""


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, worker: object) -> Any:
        return getattr(worker, self.method)(*self.args, **self.kwargs)


class Future(Protocol[Result_co]):
    def result(self) -> Result_co:
        """Wait. If a rank failed, raise the first real error, not those that it caused elsewhere."""


class WorkerGroup(ABC):
    """Every call goes to every rank of the group, so that their collectives match."""

    size: int

    @abstractmethod
    def dispatch(self, calls: Sequence[Call]) -> Future[list[Any]]:
        """Run `calls[rank]` on each rank."""

    @abstractmethod
    def subset(self, ranks: range) -> "WorkerGroup":
        """The ranks of one model, or the engines'."""

    def call_all(
        self, method: Callable[Concatenate[Worker, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Future[list[Result]]:
        return self.dispatch([Call(method.__name__, args, kwargs)] * self.size)

    def call_each(
        self,
        method: Callable[Concatenate[Worker, Argument, P], Result],
        per_rank: Sequence[Argument],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[list[Result]]:
        """Like `call_all`, with a first argument that differs by rank."""
        return self.dispatch([Call(method.__name__, (own, *args), kwargs) for own in per_rank])
