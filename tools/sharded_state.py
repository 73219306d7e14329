"""Show that sharded parameters divide a rank's weights and optimizer state.

    python -m tools.sharded_state

A small model takes one update in bf16, on one rank, at DP4, and at DP4 with `parallel.shard_parameters`. Each figure is
that of the rank with the most. Exits with 1 if, for a family or for transformers' module, a sharded rank's weights and
optimizer state are over 0.35 of one rank's.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rlcore.cluster.launch import Launcher
from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.commands.proofs.random_work import random_groups
from rlcore.config.schema.running import RayConfig
from rlcore.core.batch import Counts, Share
from tools.allocations import peak_allocated
from tools.random_model import VOCAB, random_setup, small_llama

MODEL = small_llama(hidden=384, layers=16)
LAYOUTS = {"DP4, sharded": "parallel.dp=4 parallel.shard_parameters=true", "DP4": "parallel.dp=4", "one rank": ""}
GOAL = 0.35


class Held(NamedTuple):
    state: int  # every tensor in the process after the update, but the gradients
    gradients: int
    peak: int  # of all tensors, during the update


def _bytes_of(tensors: Iterable[Any]) -> int:
    storages = {each.untyped_storage() for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter)}
    return sum(storage.nbytes() for storage in storages if storage.device.type == "cpu")


def _held_on_rank(worker: Any) -> Held:
    (group,) = random_groups(1, 2, 2, 2, VOCAB)

    def update() -> None:
        worker.compute_gradients(Share([[group]], Counts.of([group])))
        worker.apply_gradients(1e-6)

    update()  # Megatron makes Adam's moments in the first
    gc.collect()
    everything, gradients = _bytes_of(gc.get_objects()), _bytes_of(worker.models["policy"].optimizer.gradient_buffers())
    return Held(everything - gradients, gradients, everything + peak_allocated(update))


def held_bytes(launcher: Launcher, overrides: str) -> Held:
    with tempfile.TemporaryDirectory() as folder:
        setup = random_setup(Path(folder), MODEL, ["model.dtype=bfloat16", *overrides.split()])
        setup = replace(setup, placement=replace(setup.placement, replicas=0))
        by_rank = launcher.start(setup, setup.placement, None).apply(_held_on_rank)
        return Held(*map(max, zip(*by_rank, strict=True)))


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ratios = []
    print(f"{'MiB on a rank':28}{'weights and optimizer':>24}{'gradients':>24}{'peak':>24}")
    with ray_launcher(RayConfig()) as launcher:  # Ray keeps the slots of its first start, so the most ranks come first
        for implementation in ("family", "transformers"):
            own = f"model.implementation={implementation}"
            held = {name: held_bytes(launcher, f"{own} {layout}") for name, layout in LAYOUTS.items()}
            for name, sizes in reversed(held.items()):
                pairs = zip(sizes, held["one rank"], strict=True)
                cells = (f"{size / 2**20:17.0f} ({size / alone:.2f})" for size, alone in pairs)
                print(f"{implementation:14}{name:14}{''.join(cells)}", flush=True)
            ratios.append(held["DP4, sharded"].state / held["one rank"].state)
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
