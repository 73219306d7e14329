"""What makes the update faster must not change it."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore.algorithms.objectives import needs_advantages
from rlcore.cluster.hardware import choose_kernels, this_machine
from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.commands.proofs.gradients import gradient_error, save_expected_gradients
from rlcore.config.load import load_recipe
from rlcore.config.schema.models import ModelConfig
from rlcore.core.batch import mean_metrics
from rlcore.core.errors import UserError
from rlcore.core.workers import Worker
from rlcore.layers.mixture_of_experts import experts
from rlcore.run.balance import Balancer
from rlcore.run.models import RemoteModel
from rlcore.trainer.pipeline import Pipeline
from tests.support import oracle
from tests.support.parity import assert_matches_transformers, assert_slices_equal
from tests.support.runs import as_under_torchrun, assert_same_run, results_of, stop_in_pool, train_in_pool
from tests.support.workers import build, own_gradients, own_share, own_slices, random_groups, setup_for

GROUPS = random_groups([(9, [1, 21, 4]), (1, [2, 2, 9]), (14, [5, 16, 11]), (6, [22])], masked=0.2)


@pytest.fixture(params=["pytorch", "transformer_engine", "apex"])
def kernels(request, device_type):
    try:
        return f"model.kernels={choose_kernels(ModelConfig(kernels=request.param), this_machine(device_type))[0]}"
    except UserError as obstacle:
        pytest.skip(str(obstacle))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "train.recompute=true"),
        ("gemma3_text", "parallel.tp=2 parallel.sequence_parallel=true"),
        ("qwen2", "parallel.pp=2 parallel.dp=2 train.overlap=true"),
        ("qwen3_moe", "parallel.dp=2 parallel.ep=2 train.overlap=true"),
    ],
)
def test_each_librarys_gradients(ranks, family_model, kernels, family, layout):
    assert_matches_transformers(ranks, setup_for(family_model(family), f"{kernels} {layout}"), GROUPS)


@pytest.mark.gpu
def test_a_checkpoint_moves_between_libraries(pool_of, device_type, tiny_recipe, kernels, tmp_path):
    if device_type == "cpu":
        pytest.skip("CPUs have one library")
    pool, ours = pool_of(1, device_type), "model.kernels=pytorch"
    stop_in_pool(pool, tiny_recipe, tmp_path / "moved", ours, after=1)
    stop_in_pool(pool, tiny_recipe, tmp_path / "moved", kernels, after=2)
    assert_same_run(*(train_in_pool(pool, tiny_recipe, tmp_path / name, ours) for name in ("moved", "stayed")))


def _decayed(setup):
    worker = build(setup)
    before = own_slices(setup, worker)
    worker.compute_gradients(own_share(setup, []))  # all 0
    worker.apply_gradients(0.1)
    return [(piece.hf_name, old, new) for (piece, old), (_, new) in zip(before, own_slices(setup, worker), strict=True)]


def test_no_librarys_optimizer_decays_norms_or_biases(ranks, tiny_model, kernels):
    for name, old, new in ranks(1).run(_decayed, setup_for(tiny_model, f"{kernels} optim.weight_decay=0.5"))[0]:
        np.testing.assert_allclose(new, old * (1 if old.ndim == 1 else 0.95), rtol=1e-6, err_msg=name)


def _steps(setup):
    """Between backward pass and step comes a forward pass, as for the guard of an asynchronous run."""
    with patch("rlcore.trainer.data_parallel.BUCKET_ELEMENTS", 5000):
        worker = build(setup)
    for groups in (GROUPS, GROUPS[:1], GROUPS):  # the second leaves a DP rank idle
        worker.compute_gradients(own_share(setup, groups))
        worker.forward(own_share(setup, groups), "policy")
        worker.apply_gradients(0.01)
    worker.use("policy")
    return np.concatenate([values.ravel() for _, values in own_slices(setup, worker)])


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "model.dtype=bfloat16 train.max_tokens_per_microbatch=30"),
        ("qwen3", "parallel.pp=2 parallel.vpp=2 model.lora.rank=2"),
        ("qwen3_moe", "parallel.ep=2"),
    ],
)
def test_overlapped_collectives_give_the_same_weights(ranks, family_model, family, layout):
    settings = f"parallel.dp=2 optim.clip_grad=null {layout}"
    setups = [setup_for(family_model(family), f"{settings} train.overlap={on}") for on in ("true", "false")]
    overlapped, plain = (ranks(setup.layout.world_size).run(_steps, setup) for setup in setups)
    for ours, theirs in zip(overlapped, plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_run_with_overlap_syncs_saves_and_resumes_its_newest_weights(cpu_ranks, tiny_recipe, tmp_path):
    settings, pool = "train.minibatches=2 optim.clip_grad=null train.offload=true eval.sets={}", cpu_ranks(2)
    stop_in_pool(pool, tiny_recipe, tmp_path / "a", f"{settings} train.overlap=true", after=1)
    overlapped = train_in_pool(pool, tiny_recipe, tmp_path / "a", f"{settings} train.overlap=true")
    assert results_of(overlapped)[1] == results_of(train_in_pool(pool, tiny_recipe, tmp_path / "b", settings))[1]


def _with_grouped_products(setup):
    with (
        patch.object(experts, "has_grouped_kernel", lambda _: True),
        patch.object(experts, "grouped_mm", wraps=experts.grouped_mm) as product,
    ):
        worker = build(setup)
        worker.compute_gradients(own_share(setup, GROUPS))
    return own_gradients(setup, worker), product.call_count


@pytest.mark.parametrize("layout", ["train.max_tokens_per_microbatch=1", "parallel.dp=2 parallel.ep=2"])
def test_grouped_products_of_experts(cpu_ranks, family_model, layout):
    """With so few tokens in a micro-batch, some experts get none."""
    setup = setup_for(family_model("qwen3_moe"), layout)
    gradients, calls = zip(*cpu_ranks(setup.layout.world_size).run(_with_grouped_products, setup), strict=True)
    oracle.backward(model := oracle.load(setup.source.folder), GROUPS, setup.recipe)
    assert_slices_equal(gradients, oracle.gradients(model))
    assert min(calls) > 0


def _bf16_error(setup, file):
    worker = build(setup)
    worker.compute_gradients(own_share(setup, GROUPS))
    return gradient_error(worker, file, "bfloat16")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"head_dim": 256}),
        # Every expert wins, so that rounding cannot change the routes. The grouped products need aligned sizes.
        ("qwen3_moe", {"num_experts_per_tok": 4, "moe_intermediate_size": 24}),
    ],
)
def test_bf16_errs_about_as_much_as_in_transformers(ranks, family_model, kernels, family, changes, tmp_path):
    """On a GPU, only bf16 takes the tensor cores and the grouped products."""
    setup = setup_for(
        family_model(family, **changes), f"{kernels} model.dtype=bfloat16 algorithm.fresh_imp_weight_clamp=null"
    )
    save_expected_gradients(setup.sources, GROUPS, "bfloat16", tmp_path / "expected")
    (worst,) = ranks(1).run(_bf16_error, setup, tmp_path / "expected")
    assert 0.3 < worst.size < 3, worst


def _skipping(setup, groups, may_skip):
    with torchrun_launcher() as launcher:
        workers, balancer = (
            launcher.start(setup, setup.placement, 1),
            Balancer(setup.source.architecture, setup.layout, 30),
        )
        policy = RemoteModel("policy", workers, balancer, needs_advantages=may_skip)
        reports = policy.compute_gradients(groups, "reinforcement").result()
        norm = policy.apply_gradients(0.01).result()
        workers.call_all(Worker.sync_weights, 1).result()
        after = policy.forward(groups).result()
    outputs = {key: values for report in reports for key, values in report.outputs.items()}
    return mean_metrics(reports) | {"norm": norm}, outputs, after, policy.flops


@pytest.mark.parametrize(
    ("family", "layout", "zeros"),
    [("qwen3", "", 4), ("qwen3", "parallel.pp=2 parallel.dp=2", 2), ("qwen3_moe", "parallel.dp=2 parallel.ep=2", 1)],
)
def test_groups_without_advantages_skip_only_their_backward_pass(cpu_ranks, family_model, family, layout, zeros):
    setup = setup_for(family_model(family), f"{layout} optim.eps=1e-3")
    groups = [
        replace(
            group, samples=tuple(replace(each, advantages=each.advantages * (at >= zeros)) for each in group.samples)
        )
        for at, group in enumerate(GROUPS)
    ]
    pool = cpu_ranks(setup.layout.world_size)
    skipped, whole = (pool.run(as_under_torchrun, _skipping, setup, groups, flag)[0] for flag in (True, False))
    assert skipped[0] == pytest.approx(whole[0], rel=oracle.TOLERANCE) and skipped[3] < whole[3]
    torch.testing.assert_close(skipped[1:3], whole[1:3], rtol=oracle.TOLERANCE, atol=1e-5)


@pytest.mark.parametrize(
    ("setting", "may_skip"),
    [
        ("algorithm.name=gspo", True),
        ("algorithm={kl_coef: 0.1, kl_in: reward}", True),
        ("algorithm.kl_coef=0.1", False),
        ("algorithm.entropy_coef=0.1", False),
        ("algorithm.loss=mine.py:loss", False),
        ("train.load_balancing_coef=0.1", False),
    ],
)
def test_other_terms_forbid_the_skip(setting, may_skip):
    assert needs_advantages(load_recipe("quickstart", [setting])) == may_skip


class _Reads(TorchDispatchMode):
    """The operations for which the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(name in str(operation) for name in ("_local_scalar_dense", "nonzero", "masked_select", "unique")):
            self.seen.append(str(operation))
        return operation(*args, **kwargs or {})


def _host_reads(setup):
    worker, share, run, reads = build(setup), own_share(setup, GROUPS), Pipeline.run, _Reads()
    worker.compute_gradients(share)  # the first fills caches

    def watched(*arguments, **options):
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error")
        try:
            with reads, patch.object(torch.Tensor, "numpy", None), patch.object(torch.Tensor, "tolist", None):
                return run(*arguments, **options)
        finally:
            if torch.cuda.is_available():
                torch.cuda.set_sync_debug_mode("default")

    with patch.object(Pipeline, "run", watched):
        worker.forward(share, "policy"), worker.compute_gradients(share)
    return reads.seen


@pytest.mark.parametrize("settings", ["model.dtype=bfloat16 algorithm.entropy_coef=0.1", "algorithm.name=gspo"])
def test_the_host_waits_for_nothing_within_a_microbatch(ranks, tiny_model, kernels, settings):
    assert ranks(1).run(_host_reads, setup_for(tiny_model, f"{kernels} {settings}")) == [[]]
