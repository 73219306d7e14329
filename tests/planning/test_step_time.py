"""The estimated time of a step responds to each setting as the real one must."""

from pathlib import Path

import numpy as np
import pytest

from rlcore.planning.hardware import GPUS, Hardware
from rlcore.planning.lengths import ReplyLengths
from tools.planner_error import table
from tools.planners import planner_for

BASE = "rollout.max_new_tokens=8000 train.prompts_per_step=128 rollout.tp=2 rollout.kv_cache_gib=30"


def time_of(settings="", shape="qwen3_8b", gpus=16, per_node=8, gpu="H100", mean=None):
    planner = planner_for(
        shape, "gsm8k", f"{BASE} train.max_tokens_per_microbatch=16384 {settings}".split(), 500, None, mean
    )
    return planner.own_option(Hardware(gpus, 80, per_node, GPUS[gpu])).time


@pytest.mark.parametrize("mean", [100, 3200, 7900, 8000])
def test_the_lengths_have_the_stated_mean(mean):
    lengths = ReplyLengths(8000, mean)
    assert sum(span.tokens * span.running for span in lengths.spans) == pytest.approx(mean, rel=0.002)
    assert mean <= lengths.longest_of(100) <= lengths.longest_of(10_000) <= 8000


@pytest.mark.parametrize(("replies", "running"), [(64, 64), (512, 64), (512, 200)])
def test_generation_agrees_with_a_replica_that_is_stepped_token_by_token(replies, running):
    planner = planner_for("qwen3_8b", "gsm8k", ["rollout.max_new_tokens=2000"], 1)
    timer = planner.timer(Hardware(1, 80))
    engine = timer._engine(planner.recipe, planner.own_option(timer.hardware).placement)
    quantiles = [timer.lengths.longest_of((number + 0.5) / (replies - number - 0.5)) for number in range(replies)]
    lengths = np.random.default_rng(0).permutation(np.round(quantiles))
    done, seconds = np.zeros(replies), 0
    while len(batch := np.flatnonzero(done < lengths)[:running]):
        seconds += engine._decode(len(batch), 1 + done[batch].mean())
        done[batch] += 1
    assert engine.seconds(replies, running) == pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize(
    ("part", "common", "slower"),
    [
        ("generate", "", "rollout.kv_cache_gib=4"),
        ("generate", "", "rollout.max_batch_size=16"),
        ("generate", "", "algorithm.name=dapo"),
        ("generate", "rollout.tp=8", "rollout.tp=16"),
        ("forward", "", "train.minibatches=4"),
        ("forward", "", "algorithm.kl_coef=0.1"),
        ("update", "", "train.recompute=selective"),
        ("update", "train.recompute=selective", "train.recompute=true"),
        ("update", "model.lora.rank=8", "model.lora.rank=0"),
        ("update", "", "train.update_epochs=2"),
        ("update", "", "algorithm.name=ppo algorithm.group_size=8"),
        ("update", "", "parallel.tp=8"),
        ("update", "", "parallel.cp=16"),
        ("update", "", "parallel.pp=4"),
        ("update", "parallel.pp=2 parallel.vpp=2", "parallel.vpp=1"),
        ("update", "", "parallel.shard_parameters=true"),
        ("update", "", "optim.offload=true"),
        ("offload", "", "train.offload=true"),
        ("sync", "", "rollout.tp=1"),
    ],
)
def test_a_setting_slows_its_part_of_the_step(part, common, slower):
    before, after = time_of(common), time_of(f"{common} {slower}")
    assert getattr(after, part) > 1.005 * getattr(before, part)
    assert after.step == pytest.approx(sum(after[:-1]))


@pytest.mark.parametrize("split", ["parallel.ep=16", "parallel.cp=16", "parallel.shard_parameters=true"])
def test_traffic_between_nodes_costs_more(split):
    apart, together = (time_of(split, "qwen3_30b_a3b", per_node=size).update for size in (2, 16))
    assert apart > 1.05 * together


def test_decoding_follows_the_memorys_speed_and_the_update_the_arithmetic():
    h100, h200 = time_of(), time_of(gpu="H200")
    assert h200.generate < 0.8 * h100.generate and h200.update > 0.95 * h100.update


def test_more_gpus_do_not_shorten_the_longest_reply():
    few, many = time_of(gpus=128), time_of(gpus=512)
    assert many.generate > 0.85 * few.generate and many.update < 0.7 * few.update


def test_an_asynchronous_step_overlaps_generation_and_training():
    times = [time_of(f"rollout.placement=separate rollout.max_staleness={bound}") for bound in (0, 1, 4)]
    assert times[0].step > 1.3 * times[1].step and times[1].step > times[2].step
    assert times[2].step == pytest.approx(times[2].sync + max(times[2].generate, times[2].update))


def test_a_supervised_step_generates_nothing():
    time = planner_for("qwen3_600m", "dpo", []).own_option(Hardware(2, 80)).time
    assert time.generate == time.sync == 0 and 0 < time.forward < time.update / 2


def test_the_manual_states_the_present_error():
    assert table() in (Path(__file__).parents[2] / "docs/planning.md").read_text()
