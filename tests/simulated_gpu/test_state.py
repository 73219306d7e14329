"""Moving a rank's state on a GPU: offload, the weight stream, and a checkpoint's blocks."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from rlcore.families.slice_map import SliceMap
from rlcore.formats.checkpoint import folder_of
from rlcore.formats.torch_dist import write_index
from rlcore.planning.memory import model_bytes
from tools.simulated_gpu.job import Job
from tools.simulated_gpu.rank import simulated_rank
from tools.simulated_gpu.update import run_update

pytestmark = pytest.mark.simulated

MIB = 2**20
JOBS = {
    "TP2 x PP2 x DP2": Job("gpus_8", ("parallel.tp=2",), gpus=8, rank=5, layers=2),
    "experts": Job("moe", ("train.offload=false", "rollout.tp=1"), gpus=16, rank=9, layers=2),
    "LoRA": Job("gpu_24gb", ("model.lora.rank=16",), layers=1),
}


def _two_offloaded_steps(job):
    with simulated_rank(job, with_engine=True) as rank:
        gpu, sizer, steps = rank.gpu, rank.planner.sizer, []
        for step in range(2):
            run_update(rank)
            with gpu.traced() as away:
                rank.worker.sync_weights(step)
            left, pinned = gpu.memory.now, gpu.pinned.allocated
            with gpu.traced() as back:
                rank.worker.models["policy"].restore()
            steps.append((left, pinned, gpu.pinned.now, [each.cause for each in away.waits.elements()], back.waits))
        host = sizer.host_bytes(rank.planner.recipe, rank.placement)[0]
        return steps, host, model_bytes(sizer.models["policy"], 2)


def test_offload_pins_what_it_moves_once_and_waits_once_for_each_move(simulating):
    settings = ("algorithm.kl_coef=0.1", "rollout.kv_cache_gib=0.01", "train.max_tokens_per_microbatch=4096")
    job = Job("gpu_80gb", settings, layers=2)
    steps, planned, engine = simulating(_two_offloaded_steps, job)
    for left, _, pinned, waits_away, waits_back in steps:
        assert left - engine < 16 * MIB  # beside the engine's weights, its small cache
        assert pinned == pytest.approx(planned, abs=MIB)
        assert waits_away == ["synchronize"] * 2  # for the optimizer's state, and after the sync for the weights
        assert not waits_back
    assert steps[1][1] - steps[0][1] < 2 * MIB  # the second step pins only its batches


def _sync(job):
    with simulated_rank(job, with_engine=True) as rank:
        with rank.gpu.traced() as alone:
            streamed = sum(values.numel() for _, values in rank.worker.manager.stream(rank.worker.read_policy))
        with rank.gpu.traced() as sync:
            rank.worker.sync_weights(1)
        assert streamed == model_bytes(rank.setup.source.architecture, 1) * rank.placement.colocated
        return alone, sync, rank.setup.recipe.rollout.sync_bucket_mib * MIB


@pytest.mark.parametrize("name", JOBS)
def test_the_weight_stream_takes_four_buckets_and_waits_only_for_its_checksums(simulating, name):
    alone, sync, bucket = simulating(_sync, JOBS[name])
    assert 0 < alone.peak - alone.start <= 4 * bucket
    assert len(sync.kernels) > len(alone.kernels) and set(sync.collectives) <= {"send", "recv_"}
    assert [wait.line.function for wait in sync.waits.elements()] == ["_check"] * ("recv_" in sync.collectives)


def test_weights_go_to_separate_engines_from_two_buckets(simulating):
    _, sync, bucket = simulating(_sync, Job("gsm8k_grpo", gpus=4, rank=1, layers=2))
    assert not sync.waits and set(sync.collectives) == {"send"}
    assert 0 < sync.peak - sync.start <= 2 * bucket


def _saved(job, folder):
    """Writing gigabytes would only test the disk, so the blocks stop short of it."""
    with simulated_rank(job) as rank, patch("rlcore.trainer.state.write_data_file") as write:
        rank.worker.models["policy"].optimizer.begin_at(1)
        with rank.gpu.traced() as trace:
            rank.worker.begin_saving(folder, ["policy"], True)
            rank.worker.end_saving()
        blocks = [(place, values.shape, values.nbytes, values.device.type) for place, values in write.call_args[0][2]]
        return trace, blocks, rank.planner.sizer.host_bytes(rank.planner.recipe, rank.placement)[job.rank]


@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_takes_the_planned_host_memory_and_none_on_the_gpu(simulating, name, tmp_path):
    job = replace(JOBS[name], overrides=(*JOBS[name].overrides, "checkpoint.overlap=true"), rank=0)
    trace, blocks, planned = simulating(_saved, job, tmp_path)
    assert trace.peak == trace.start and not trace.collectives
    assert all(shape == tuple(map(len, place.region)) and device == "cpu" for place, shape, _, device in blocks)
    assert sum(size for _, _, size, _ in blocks) == pytest.approx(planned, rel=0.01)


def _step_count_after_loading(folder):
    job = Job("gpu_80gb", ("model.path=tiny", "algorithm.kl_coef=0.1"), layers=1, reply_tokens=16)
    with simulated_rank(job) as rank:
        run_update(rank)
        rank.worker.forward(rank.share, "reference")  # so that the policy is saved from its offloaded copy
        rank.worker.begin_saving(folder, ["policy"], False)
        files = [rank.worker.end_saving()["policy"]]
        write_index(folder_of("policy", folder), files, SliceMap.of(rank.setup.source.architecture))
    with simulated_rank(job) as rank:
        rank.worker.load_state(folder, ["policy"])
        optimizer = rank.worker.models["policy"].optimizer
        return optimizer.step_count, {each.device.type for each in optimizer.state()}


def test_an_offloaded_policy_is_saved_and_loads_onto_a_gpu(simulating, tmp_path):
    assert simulating(_step_count_after_loading, tmp_path) == (2, {"cuda"})
