"""The estimated speed of one pack: a prompt of 128 tokens with four replies of 993."""

from dataclasses import replace

import pytest

from rlcore.planning.hardware import Hardware
from tools.simulated_gpu.costs import FAST, SLOW
from tools.simulated_gpu.job import Job
from tools.simulated_gpu.rank import planner_of

pytestmark = pytest.mark.simulated

SETTINGS = ("algorithm.group_size=4", "train.max_tokens_per_microbatch=4100")


@pytest.mark.parametrize(
    ("model", "least_mfu", "launches", "gigabytes"),
    [("qwen3_600m", 0.33, 1042, 46.7), ("qwen3_8b", 0.48, 1306, 197.1)],
)
def test_launches_and_bytes_have_not_grown_by_a_tenth(update_of, model, least_mfu, launches, gigabytes):
    update = update_of(Job("gsm8k", (f"model={model}", *SETTINGS), prompt_tokens=128, reply_tokens=993))
    kernels, packs = update.pass_kernels, update.microbatches
    assert update.tokens == 4096
    # Both ways, so that a gain is written down here and cannot be lost unseen.
    assert len(kernels) / packs == pytest.approx(launches, rel=0.1)
    assert sum(kernel.moved for kernel in kernels) / packs / 1e9 == pytest.approx(gigabytes, rel=0.1)
    assert update.mfu[0] >= least_mfu


@pytest.mark.parametrize("model", ["qwen3_600m", "qwen3_8b"])
def test_the_planners_time_for_the_passes_is_that_of_their_kernels(update_of, model):
    job = Job("gsm8k", (f"model={model}", *SETTINGS), prompt_tokens=128, reply_tokens=993)
    update, planner = update_of(job), replace(planner_of(job), mean_reply=993)
    slow, fast = (sum(map(speeds.seconds, update.pass_kernels)) / update.microbatches for speeds in (SLOW, FAST))
    planned = planner.own_option(Hardware(1, 80)).time.update / planner.sizer.work.prompts
    assert 0.9 * fast < planned < 1.1 * slow
