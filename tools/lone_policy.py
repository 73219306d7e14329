"""The trainer alone, on one rank in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.cluster.worker import WorkerSetup
from rlcore.planning.memory import Sizer
from rlcore.planning.microbatch_size import Capacity
from rlcore.planning.saturation import enough_tokens
from rlcore.planning.workload import Workload
from rlcore.run.balance import Balancer
from rlcore.run.models import RemoteModel


@contextmanager
def lone_policy(setup: WorkerSetup) -> Iterator[RemoteModel]:
    """Its micro-batches have the size that the recipe states, and else the one that a run would choose."""
    setup, model = _without_engines(setup), setup.source.architecture
    with torchrun_launcher() as launcher:
        if tokens := setup.recipe.train.max_tokens_per_microbatch:
            balancer = Balancer(model, setup.layout, tokens)
        else:
            device, itemsize = launcher.devices.kind, setup.dtype.itemsize
            tokens = capacity_of(setup, device, launcher.machine.memory_bytes).tokens
            balancer = Balancer(model, setup.layout, tokens, enough_tokens(device, itemsize, setup.layout))
        yield RemoteModel("policy", launcher.start(setup, setup.placement, None), balancer)


def capacity_of(setup: WorkerSetup, device: str, memory_bytes: float) -> Capacity:
    """The planner's view of that rank."""
    model, itemsize = setup.source.architecture, setup.dtype.itemsize
    sizer = Sizer({"policy": model}, None, Workload.of(setup.recipe, 1), itemsize, device)
    return Capacity(sizer, setup.recipe, _without_engines(setup).placement, memory_bytes)


def _without_engines(setup: WorkerSetup) -> WorkerSetup:
    return replace(setup, placement=replace(setup.placement, replicas=0))
