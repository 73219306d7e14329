"""An empty or non-finite update changes nothing, and is reported."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist

from rlcore.cluster.rank_process import HOSTED
from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.core.errors import RunError
from rlcore.run.balance import Balancer
from rlcore.run.guard import LogprobGuard
from rlcore.run.learner import MAX_SKIPS_IN_A_ROW, Learner
from rlcore.run.models import RemoteModel
from tests.support.workers import build, own_share, own_slices, random_groups, setup_for

GROUPS = random_groups([(5, [7, 3]), (4, [6, 9])])


def _flat(setup, worker):
    return np.concatenate([values.ravel() for _, values in own_slices(setup, worker)])


def _spoil(poison, weight):
    weight.main_grad.mul_(poison)


def _step_after(setup, poison):
    worker, share = build(setup), own_share(setup, GROUPS)
    if poison is not None:
        before = _flat(setup, worker)
        if dist.get_rank() == dist.get_world_size() - 1:
            weight = list(worker.models["policy"].chunks.parameters())[-1]
            hook = weight.register_post_accumulate_grad_hook(partial(_spoil, poison))
        worker.compute_gradients(share)
        assert not math.isfinite(worker.apply_gradients(0.1))
        assert (_flat(setup, worker) == before).all()
        if dist.get_rank() == dist.get_world_size() - 1:
            hook.remove()
    worker.compute_gradients(share)
    worker.apply_gradients(0.1)
    return _flat(setup, worker)


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("overrides", ["model.dtype=bfloat16", "parallel.pp=2 parallel.dp=2 optim.clip_grad=null"])
def test_a_bad_gradient_on_one_rank_leaves_no_trace(ranks, tiny_model, overrides, poison):
    setup = setup_for(tiny_model, f"{overrides} optim.weight_decay=0.1 optim.eps=1e-3")
    pool = ranks(setup.layout.world_size)
    for poisoned, clean in zip(pool.run(_step_after, setup, poison), pool.run(_step_after, setup, None), strict=True):
        np.testing.assert_allclose(poisoned, clean, atol=1e-5)


def _updates(setup, groups, count):
    with torchrun_launcher() as launcher:
        balancer = Balancer(setup.source.architecture, setup.layout, 4096)
        workers = launcher.start(setup, setup.placement, 1)
        models = {"policy": RemoteModel("policy", workers, balancer)}
        learner = Learner(models, LogprobGuard(math.inf))
        before = _flat(setup, HOSTED.worker)
        try:
            for _ in range(count):
                learner.begin(groups, "reinforcement", 0)
                learner.compute_gradients(groups, "policy")
                learner.apply("policy", 0.1)
                outcome = learner.finish()
        except RunError as error:
            outcome = str(error)
        assert (_flat(setup, HOSTED.worker) == before).all()
    return outcome


def test_a_batch_with_every_token_masked(cpu_ranks, tiny_model):
    setup = setup_for(tiny_model, "optim.weight_decay=0.1")
    (metrics,) = cpu_ranks(1).run(_updates, setup, random_groups([(5, [7, 3])], masked=1.0), 1)
    assert metrics["actor/skipped_updates"] == 1


def test_skips_are_reported_and_do_not_go_on_for_ever(cpu_ranks, tiny_model):
    sample = GROUPS[0].samples[0]
    groups = [replace(GROUPS[0], samples=(replace(sample, advantages=sample.advantages * np.inf),))]
    (metrics,) = cpu_ranks(1).run(_updates, setup_for(tiny_model), groups, MAX_SKIPS_IN_A_ROW - 1)
    assert metrics["actor/skipped_updates"] == 1
    (message,) = cpu_ranks(1).run(_updates, setup_for(tiny_model), groups, MAX_SKIPS_IN_A_ROW)
    assert "not finite 10 times in a row" in message
