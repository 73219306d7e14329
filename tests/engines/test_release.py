"""torchrun's processes host one worker after another."""

from dataclasses import dataclass

import pytest
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.core.workers import Worker
from rlcore.run.balance import Balancer
from rlcore.run.models import RemoteModel
from tests.support.workers import random_groups, setup_for

_STORAGES = []  # of the rank's workers so far


@dataclass(frozen=True)
class Watched:
    """Builds a worker, but only if the earlier ones have given up their tensors."""

    setup: object

    def __call__(self, seat):
        assert all(storage.expired() for storage in _STORAGES)
        worker = self.setup(seat)
        tensors = [tensor for model in worker.models.values() for tensor in model.chunks.parameters()]
        tensors += worker.models["policy"].optimizer.gradient_buffers() + worker.models["policy"].optimizer.state()
        _STORAGES.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)
        return worker


def _one_after_another(setups):
    _STORAGES.clear()
    with torchrun_launcher() as launcher:
        if dist.get_rank() > 0:
            launcher.serve()
        for setup in setups if dist.get_rank() == 0 else []:
            workers = launcher.start(Watched(setup), setup.placement, 1)
            policy = RemoteModel("policy", workers, Balancer(setup.source.architecture, setup.layout, 100))
            workers.call_all(Worker.sync_weights, 0).result()
            policy.compute_gradients(random_groups([(5, [4, 6]), (3, [2, 7])]), "reinforcement").result()
            policy.apply_gradients(0.01).result()
    return sum(not storage.expired() for storage in _STORAGES), len(dist.distributed_c10d._world.pg_map)


def _groups_when_idle():
    with torchrun_launcher() as launcher:
        if dist.get_rank() > 0:
            launcher.serve()
    return len(dist.distributed_c10d._world.pg_map)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_worker_is_released_before_the_next_and_at_the_end(ranks, tiny_model, dtype):
    layouts = ["parallel.dp=2 train.overlap=true", "parallel.tp=2 parallel.sequence_parallel=true", "parallel.pp=2"]
    setups = [setup_for(tiny_model, f"{layout} model.dtype={dtype}") for layout in layouts]
    before = ranks(2).run(_groups_when_idle)  # other tests may have left some in the pool
    for (storages, groups), groups_before in zip(ranks(2).run(_one_after_another, setups), before, strict=True):
        assert storages == 0 and groups <= groups_before
