"""Show that a micro-batch's memory grows with its tokens, not with their square.

    python -m tools.activation_memory

One micro-batch of a tiny model runs forward and backward, with 4,000 to 32,000 response tokens in one group. The
figure is the peak of PyTorch's CPU allocations above the weights, gradients and optimizer state. Exits with 1 if
the bytes per token at any size exceed those at the smallest by more than 10%.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.commands.proofs.random_work import random_groups
from rlcore.core.batch import Counts, Share
from rlcore.core.tiles import KEPT_LOGITS
from rlcore.core.workers import RankInfo, Worker
from tools.allocations import peak_allocated
from tools.random_model import VOCAB, random_setup, small_llama

SIZES = (4_000, 8_000, 16_000, 32_000)
PROMPT = 100


def peak_bytes(worker: Worker, responses: int, length: int) -> int:
    (group,) = random_groups(1, PROMPT, responses, length, VOCAB)
    return peak_allocated(lambda: worker.compute_gradients(Share([[group]], Counts.of([group]))))


def main() -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    KEPT_LOGITS["cpu"] = 0  # that bounded extra of the small sizes would hide any growth
    shapes = {
        "responses of 125 tokens": lambda tokens: tokens // 125,
        "8 responses": lambda tokens: 8,
        "1 response": lambda tokens: 1,
    }
    is_linear = True
    with tempfile.TemporaryDirectory() as folder, torchrun_launcher():
        worker = random_setup(Path(folder), small_llama(hidden=64, layers=2), ["rollout.engine=builtin"])(
            RankInfo(torch.device("cpu"))
        )
        print(f"{'MiB at response tokens':26}" + "".join(f"{tokens:8}" for tokens in SIZES))
        for name, responses in shapes.items():
            peaks = [peak_bytes(worker, responses(tokens), tokens // responses(tokens)) for tokens in SIZES]
            print(f"{name:26}" + "".join(f"{peak / 2**20:8.0f}" for peak in peaks), flush=True)
            is_linear &= all(peak / size <= 1.1 * peaks[0] / SIZES[0] for peak, size in zip(peaks, SIZES, strict=True))
    return int(not is_linear)


if __name__ == "__main__":
    sys.exit(main())
