"""Compare the activation memory and the time of the three settings of `train.recompute`.

    python -m tools.recompute_cost

Small models run on one thread of the CPU, where both are measured. Published ones run on simulated GPUs, with a few of
their layers, where the memory is counted and the time is estimated. Exits with 1 if selective recompute saves less than
a fifth of the memory anywhere, or costs a simulated GPU more than 8% of its time.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tools.shapes import llama, with_experts
from tools.simulated_gpu import native
from tools.simulated_gpu.job import Job

SETTINGS = ("false", "selective", "true")
_SMALL = llama(512, 1536, 8, 8, 2, vocab=1024) | {"model_type": "qwen3", "head_dim": 64}
ON_THE_CPU = {
    "Qwen3, hidden 512": (_SMALL, []),
    "the same with experts": (with_experts(_SMALL, 8, 4, 192), []),
    "the same as transformers' module": (_SMALL, ["model.implementation=transformers"]),
}
_PACK = "algorithm.group_size=2 train.prompts_per_step=8 train.max_tokens_per_microbatch=8192 parallel.dp=8"
SIMULATED = {
    "Qwen3-8B": "model=qwen3_8b",
    "Qwen3-30B-A3B, EP8": "model=qwen3_30b_a3b parallel.ep=8",
    "DeepSeek-V3, TP8, EP64": "model=deepseek_v3 parallel.tp=8 parallel.ep=64",
}


class Cost(NamedTuple):
    memory: float
    seconds: float


def measured(config: dict[str, Any], overrides: list[str]) -> Iterator[Cost]:
    """One pack of 1,024 tokens. The least of three times counts."""
    import torch

    from rlcore.cluster.torchrun_launcher import torchrun_launcher
    from rlcore.commands.proofs.random_work import random_groups
    from rlcore.core.batch import Counts, Share
    from rlcore.core.workers import RankInfo
    from tools.allocations import peak_allocated
    from tools.random_model import random_setup

    groups = random_groups(1, 128, 4, 225, config["vocab_size"])
    share = Share([groups], Counts.of(groups))
    for setting in SETTINGS:
        with tempfile.TemporaryDirectory() as folder, torchrun_launcher():
            own = ["rollout.engine=builtin", "model.dtype=float32", f"train.recompute={setting}", *overrides]
            worker = random_setup(Path(folder), config, own)(RankInfo(torch.device("cpu")))
            torch.set_num_threads(1)
            run = partial(worker.compute_gradients, share)
            seconds = min(timeit.repeat(run, timer=time.process_time, repeat=3, number=1))
            yield Cost(peak_allocated(run), seconds)


def simulated(overrides: str, setting: str) -> Cost:
    """Packs of one sample with 8,192 tokens, through 12 layers. The time is the middle of the two estimates."""
    from tools.simulated_gpu.costs import FAST, SLOW
    from tools.simulated_gpu.update import simulate_update

    own = f"{_PACK} {overrides} train.recompute={setting}".split()
    update = simulate_update(Job("gsm8k", tuple(own), layers=12, prompt_tokens=193, reply_tokens=8000))
    seconds = sum(speeds.seconds(kernel) for speeds in (SLOW, FAST) for kernel in update.pass_kernels) / 2
    return Cost(update.activations, seconds)


def show(name: str, none: Cost, selective: Cost, full: Cost) -> Cost:
    """Prints a row, and returns the ratios of selective recompute."""
    ratios = [Cost(each.memory / none.memory, each.seconds / none.seconds) for each in (selective, full)]
    cells = "".join(f"{each.memory:18.2f}{each.seconds:7.2f}" for each in ratios)
    print(f"{name:34}{none.memory / 2**20:10,.0f}{cells}", flush=True)
    return ratios[0]


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(f"{'':34}{'false: MiB':>10}{'selective: memory':>18}{'time':>7}{'true: memory':>18}{'time':>7}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), native.start) as process:
        on_gpus = [show(name, *process.map(simulated, [own] * 3, SETTINGS)) for name, own in SIMULATED.items()]
    on_the_cpu = [show(name, *measured(*own)) for name, own in ON_THE_CPU.items()]
    saves = all(each.memory <= 0.8 for each in [*on_gpus, *on_the_cpu])
    return int(not (saves and all(each.seconds <= 1.08 for each in on_gpus)))


if __name__ == "__main__":
    sys.exit(main())
