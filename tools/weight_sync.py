"""Measure the sync from Megatron into vLLM: its share of the reference step, and its extra memory.

    python -m tools.weight_sync [path/to/gsm8k/train.jsonl]

The memory is the peak of PyTorch's allocations during a sync, on any rank, for a random model with 4 layers and with
40. The time needs the data. Exits with 1 if the memory exceeds two buckets plus the largest tensor, or if the sync
takes 3% of the step or more.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.cluster.worker import WorkerSetup
from rlcore.config.schema.running import RayConfig
from rlcore.core.workers import Call, RankInfo, Worker
from rlcore.families.slice_map import SliceMap
from tools.allocations import peak_allocated
from tools.random_model import random_setup, small_llama
from tools.reference_step import reference_run

BUCKET_MIB, MAX_SHARE = 2, 0.03


@dataclass(frozen=True)
class Measured:
    """Builds workers that can also measure a sync."""

    setup: WorkerSetup

    def __call__(self, info: RankInfo) -> Worker:
        worker = self.setup(info)
        vars(worker)["measured_sync"] = lambda: peak_allocated(lambda: worker.sync_weights(0))
        return worker


def memory_is_bounded(where: str, layers: int) -> bool:
    overrides = [
        "rollout.engine=vllm",
        "parallel.pp=2",
        f"rollout.placement={where}",
        f"rollout.sync_bucket_mib={BUCKET_MIB}",
    ]
    with tempfile.TemporaryDirectory() as folder, ray_launcher(RayConfig()) as launcher:
        setup = random_setup(Path(folder), small_llama(hidden=256, layers=layers), overrides)
        workers = launcher.start(Measured(setup), setup.placement, None)
        peak = max(workers.dispatch([Call("measured_sync")] * workers.size).result()) / 2**20
    sizes = [
        math.prod(shape) * setup.dtype.itemsize / 2**20
        for shape in SliceMap.of(setup.source.architecture).hf_shapes.values()
    ]
    bound = 2 * BUCKET_MIB + max(sizes)
    print(
        f"{where}, {layers} layers ({sum(sizes):.0f} MiB): {peak:.1f} MiB extra; the bound is {bound:.1f}", flush=True
    )
    return peak <= bound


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
        print("SKIPPED the memory, which is measured on CPUs only")
    else:
        results += [memory_is_bounded(where, layers) for where in placements for layers in (4, 40)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
