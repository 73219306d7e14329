"""The trainer alone, on one rank in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.cluster.worker import WorkerSetup
from rlcore.run.balance import Balancer
from rlcore.run.models import RemoteModel


@contextmanager
def lone_policy(setup: WorkerSetup) -> Iterator[RemoteModel]:
    setup = replace(setup, placement=replace(setup.placement, replicas=0))
    assert setup.recipe.train.max_tokens_per_microbatch
    balancer = Balancer(setup.source.architecture, setup.layout, setup.recipe.train.max_tokens_per_microbatch)
    with torchrun_launcher() as launcher:
        yield RemoteModel("policy", launcher.start(setup, setup.placement, None), balancer)
