"""Separate engines get their weights over the bridge: NCCL on GPUs, gloo on CPUs. This test needs no Ray."""

from contextlib import closing

import pytest
import torch.distributed as dist

from rlcore.cluster.network import join_bridge, join_world
from rlcore.core.engine import Sampling
from rlcore.core.workers import RankInfo
from rlcore.engines.generation import generate
from tests.support import oracle
from tests.support.engines import requests
from tests.support.pool import RankPool, own_device
from tests.support.workers import setup_for

BATCH = requests(Sampling(8, 1.0), lengths=(5, 33), siblings=2)


def _sync_and_generate(setup, file):
    """The ranks leave the pool's world, and form the trainer's and the engines' as Ray's ranks do."""
    rank, device, placement = dist.get_rank(), own_device(), setup.placement
    dist.destroy_process_group()
    store, world = dist.FileStore(str(file), -1), next(ranks for ranks in placement.worlds if rank in ranks)
    join_world(
        device, store=dist.PrefixStore(f"world{world.start}", store), rank=world.index(rank), world_size=len(world)
    )
    worker = setup(RankInfo(device, rank, join_bridge(device, dist.PrefixStore("bridge", store), rank, placement.size)))
    for version in range(2):  # the second sync reuses the connections of the first
        worker.sync_weights(version)
    return generate(worker.engine, BATCH) if rank in placement.engine_ranks else None


@pytest.mark.parametrize("layout", ["rollout.replicas=1", "parallel.tp=2 rollout.replicas=2"])
def test_every_replica_gets_the_weights(device_type, tiny_model, tmp_path, layout):
    setup = setup_for(tiny_model, f"rollout.placement=separate rollout.sync_bucket_mib=0.02 parallel.dp=1 {layout}")
    with closing(RankPool(setup.placement.size, device_type, tmp_path)) as pool:
        results = pool.run(_sync_and_generate, setup, tmp_path / "bridge")
    model = oracle.load(tiny_model)
    for rank in setup.placement.engine_ranks:
        for request, trajectory in zip(BATCH, results[rank], strict=True):
            expected, _ = oracle.token_logprobs(model, request.prompt_ids, trajectory.ids, 1.0)
            oracle.assert_close(trajectory.logprobs, expected.detach().numpy(), f"rank {rank}")
