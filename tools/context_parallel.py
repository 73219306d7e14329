"""Show that context parallelism divides a rank's activation memory.

    python -m tools.context_parallel

One micro-batch of a small model runs forward and backward at CP 1, 2 and 4. The figure is the peak of PyTorch's CPU
allocations above the weights, gradients and optimizer state, on the rank with the most. Exits with 1 if that at CP4 is
over 0.35 of that at CP1.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from rlcore.cluster.launch import Launcher
from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.commands.proofs.random_work import random_groups
from rlcore.config.schema.running import RayConfig
from rlcore.core.batch import Counts, Share
from rlcore.core.tiles import KEPT_LOGITS
from tools.allocations import peak_allocated
from tools.random_model import VOCAB, random_setup
from tools.shapes import llama

MODEL = llama(144, 384, 8, 9, 3, vocab=VOCAB)  # 8 layers, and 9 heads on 3 KV heads, which neither 2 nor 4 divides
PROMPT, REPLIES, REPLY = 1_000, 2, 3_500
GOAL = 0.35


def _peak_on_rank(worker: Any) -> int:
    KEPT_LOGITS["cpu"] = 0  # a bounded extra, which so small a pack would not fill at any CP
    (group,) = random_groups(1, PROMPT, REPLIES, REPLY, VOCAB)
    return peak_allocated(lambda: worker.compute_gradients(Share([[group]], Counts.of([group]))))


def peak_bytes(launcher: Launcher, overrides: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        setup = random_setup(Path(folder), MODEL, ["rollout.engine=builtin", "model.dtype=float32", *overrides])
        return max(launcher.start(setup, setup.placement, None).apply(_peak_on_rank))


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ratios = []
    with ray_launcher(RayConfig()) as launcher:
        for recompute in ("train.recompute=false", "train.recompute=true"):
            # Ray keeps the slots of its first start, so the most ranks come first.
            peaks = {cp: peak_bytes(launcher, [f"parallel.cp={cp}", recompute]) for cp in (4, 2, 1)}
            cells = (f"CP{cp} {peaks[cp] / 2**20:4.0f} MiB ({peaks[cp] / peaks[1]:.2f})" for cp in (1, 2, 4))
            print(f"{recompute:23}{'   '.join(cells)}", flush=True)
            ratios.append(peaks[4] / peaks[1])
    return int(max(ratios) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
