"""Measure the sync from Megatron into vLLM: its extra memory, the cost of its checks, and its share of a step.

    python -m tools.weight_sync [path/to/gsm8k/train.jsonl]

The memory is the peak of PyTorch's allocations during a sync, on any rank, for a random model with 4 layers and with
40. The checks are timed inside the syncs of a larger one in bf16. The share of the reference step needs the data. Exits
with 1 if the memory exceeds four buckets, if the checks take over a tenth of a sync, or a sync 3% of the step or more.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.config.schema.running import RayConfig
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.engines.vllm import loading
from rlcore.planning.memory import model_bytes
from rlcore.weights import messages
from rlcore.weights.streams import Needs, WeightStream, checked_for_completeness
from tools.allocations import peak_allocated
from tools.random_model import random_setup, small_llama
from tools.reference_step import reference_run

BUCKET_MIB, MAX_SHARE, MAX_CHECKS_SHARE = 2, 0.03, 0.1
CHECKED_CASES = {"colocated": "parallel.pp=2 rollout.tp=2", "separate": "rollout.placement=separate"}


@contextmanager
def workers_for(config: dict[str, Any], overrides: str) -> Iterator[tuple[WorkerGroup, float]]:
    """After their first sync, which makes the plan. With the model's size in MiB."""
    with tempfile.TemporaryDirectory() as folder, ray_launcher(RayConfig()) as launcher:
        setup = random_setup(Path(folder), config, ["rollout.engine=vllm", *overrides.split()])
        workers = launcher.start(setup, setup.placement, None)
        workers.call_all(Worker.sync_weights, 0).result()
        yield workers, model_bytes(setup.source.architecture, setup.dtype.itemsize) / 2**20


def peak_of_a_sync(worker: Worker) -> int:
    return peak_allocated(lambda: worker.sync_weights(1))


def memory_is_bounded(where: str, layers: int) -> bool:
    overrides = f"parallel.pp=2 rollout.placement={where} rollout.sync_bucket_mib={BUCKET_MIB}"
    with workers_for(small_llama(hidden=256, layers=layers), overrides) as (workers, size):
        peak, bound = max(workers.apply(peak_of_a_sync)) / 2**20, 4 * BUCKET_MIB
    print(f"{where}, {layers} layers ({size:.0f} MiB): {peak:.1f} MiB extra; the bound is {bound}", flush=True)
    return peak <= bound


def seconds_of_a_sync(worker: Worker) -> tuple[float, float]:
    """In all, and in the checks: the checksums, the search for unwritten elements, and the count of what arrived."""
    checks = 0.0

    def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal checks
            began = time.perf_counter()
            result = function(*arguments)
            checks += sign * (time.perf_counter() - began)
            return result

        return call

    def timed_count(stream: WeightStream, needs: Needs) -> WeightStream:
        """The time that it spends waiting for the stream is not its own."""
        counted = checked_for_completeness(iter(timed(lambda: next(stream, None), -1), None), needs)
        return iter(timed(lambda: next(counted, None)), None)

    with (
        patch.object(messages, "sum_bits", timed(messages.sum_bits)),
        patch.object(loading, "_holding_nan", timed(loading._holding_nan)),
        patch("rlcore.cluster.worker.checked_for_completeness", timed_count),
    ):
        began = time.perf_counter()
        worker.sync_weights(1)
        return time.perf_counter() - began, checks


def checks_are_cheap(where: str) -> bool:
    """Each time is the slowest rank's, and the least of many syncs, because other programs only add to it."""
    overrides = f"model.dtype=bfloat16 {CHECKED_CASES[where]}"
    with workers_for(small_llama(hidden=1024, layers=16), overrides) as (workers, size):
        syncs = [[max(by_rank) for by_rank in zip(*workers.apply(seconds_of_a_sync), strict=True)] for _ in range(40)]
    seconds, checks = (min(times) for times in zip(*syncs, strict=True))
    print(f"{where} ({size:.0f} MiB): a sync takes {seconds:.3f} s, and its checks {checks / seconds:.1%}", flush=True)
    return checks / seconds <= MAX_CHECKS_SHARE


def time_is_small(where: str, data: Path) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        _, *rows = reference_run(data, 4, Path(scratch), {"rollout.engine": "vllm", "rollout.placement": where})
    sync, step = (median(row[f"time/{phase}"] for row in rows) for phase in ("weight_sync", "step"))
    print(f"{where}: the sync takes {sync:.2f} s of {step:.1f} s, or {sync / step:.1%}", flush=True)
    return sync / step < MAX_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", help="GSM8K's train.jsonl")
    data, placements = parser.parse_args().data, ("colocated", "separate")
    results = [time_is_small(where, data) for where in placements if data]
    if torch.cuda.is_available():
        print("SKIPPED the memory and the checks, which are measured on CPUs only")
    else:
        results += [memory_is_bounded(where, layers) for where in placements for layers in (4, 40)]
        results += [checks_are_cheap(where) for where in placements]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
