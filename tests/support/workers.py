"""Building a worker on a pool's rank, and looking inside it."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from rlcore.algorithms.registry import algorithm_for
from rlcore.cluster.placement import Devices, place
from rlcore.config.load import load_recipe
from rlcore.controller.balance import Balancer
from rlcore.core.batch import TrainGroup, TrainSample
from rlcore.core.seat import Seat
from rlcore.core.trajectory import Trajectory
from rlcore.families.hf_folder import locate_tensors, read_json
from rlcore.families.pretrained import Pretrained
from rlcore.families.registry import read_architecture
from rlcore.families.scalar import read_scalar_architecture
from rlcore.families.slice_map import slices_of
from rlcore.weights.local_shards import LocalShards
from rlcore.workers.setup import WorkerSetup
from tests.support.pool import own_device


def pretrained(folder, vocab=None, read=read_architecture):
    model = read(read_json(folder / "config.json"), "config.json")
    return Pretrained(folder, model, locate_tensors(folder, model), vocab or model.vocab, frozenset())


def setup_for(folder, overrides="", vocab=None):
    """`overrides` are separated by spaces."""
    base = [f"model.path={folder}", "model.dtype=float32", "rollout.engine=builtin", "rollout.kv_cache_gib=1"]
    recipe = load_recipe("quickstart", [*base, *overrides.split()])
    sources = dict.fromkeys(algorithm_for(recipe).roles, pretrained(folder, vocab))
    for role, side in recipe.side_models.items():
        if role in sources:
            sources[role] = pretrained(Path(side.config.path or folder), read=read_scalar_architecture)
    placement = place(recipe, {role: source.architecture for role, source in sources.items()}, Devices("cpu"))
    return WorkerSetup(recipe, sources, placement, longest_sequence=256)


def random_groups(shapes, vocab=101, seed=0, masked=0.0):
    """`shapes` holds a (prompt length, response lengths) for each group."""
    generator, groups, keys = np.random.default_rng(seed), [], iter(range(10**6))

    def sample(length):
        ids, mask = generator.integers(vocab, size=length, dtype=np.int32), generator.random(length) >= masked
        trajectory = Trajectory(ids, mask, np.full(length, -4, np.float32), np.zeros(length, np.int32), "length")
        return TrainSample(next(keys), trajectory, np.full(length, generator.normal(), np.float32))

    for prompt, lengths in shapes:
        groups.append(TrainGroup(generator.integers(vocab, size=prompt, dtype=np.int32), tuple(map(sample, lengths))))
    return groups


def own_share(setup, groups):
    balancer = Balancer(setup.source.architecture, setup.layout, setup.recipe.train.max_tokens_per_microbatch)
    return balancer.shares(groups)[setup.layout.coordinates(dist.get_rank()).dp]


def build(setup):
    return setup(Seat(own_device(), dist.get_rank()))


def own_slices(setup, worker, select=torch.Tensor.detach, role="policy"):
    at, shards = setup.layout.coordinates(dist.get_rank()), LocalShards(worker.models[role].gpt, select)
    pieces = slices_of(setup.sources[role].architecture, setup.placement.sites[role].layout, at.tp, at.pp)
    return [(piece, shards.view(piece).to("cpu", torch.float32, copy=True).numpy()) for piece in pieces]


def own_gradients(setup, worker, role="policy"):
    """The distributed optimizer leaves each DP rank with one reduced part, so the parts are put together first."""
    group = parallel_state.get_data_parallel_group()
    for buffer in worker.models[role].optimizer.ddp.buffers:
        for bucket in buffer.buckets:
            parts = bucket.grad_data.chunk(group.size())
            dist.all_gather(list(parts), parts[group.rank()].clone(), group=group)
    return own_slices(setup, worker, lambda weight: weight.main_grad, role)
