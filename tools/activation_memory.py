"""Show that a micro-batch's memory grows with its tokens, not with their square.

    python -m tools.activation_memory

One micro-batch of a tiny model runs forward and backward, with 4,000 to 32,000 response tokens in one group. The
figure is the peak of PyTorch's CPU allocations above the weights, gradients and optimizer state. Exits with 1 if
the bytes per token at any size exceed those at the smallest by more than 10%.
"""

import os
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaConfig, LlamaForCausalLM

from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.config.schema import Recipe
from rlcore.core.batch import Share, TrainGroup, TrainSample
from rlcore.core.trajectory import Trajectory
from rlcore.core.workers import Worker
from rlcore.families.hf_folder import locate_tensors, read_json
from rlcore.families.layouts import layout_for
from rlcore.families.pretrained import Pretrained
from rlcore.families.registry import read_architecture
from rlcore.workers.setup import WorkerSetup

SIZES = (4_000, 8_000, 16_000, 32_000)
VOCAB, PROMPT = 8_192, 100


def tiny_worker(folder: Path) -> Worker:
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=VOCAB, max_position_embeddings=2**16)
    LlamaForCausalLM(config).save_pretrained(folder)
    model, recipe = read_architecture(read_json(folder / "config.json"), "config.json"), Recipe()
    source = Pretrained(folder, model, locate_tensors(folder, model), VOCAB, frozenset())
    return WorkerSetup(recipe, source, layout_for(recipe.parallel, model, dp=1), torch.float32)(torch.device("cpu"))


def peak_bytes(worker: Worker, responses: int, length: int) -> int:
    ids, ones = np.arange(length, dtype=np.int32) % VOCAB, np.ones(length, np.float32)
    trajectory = Trajectory(ids, ones > 0, -ones, np.zeros(length, np.int32), "length")
    group = TrainGroup(ids[:PROMPT], tuple(TrainSample(key, trajectory, ones) for key in range(responses)))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        worker.compute_gradients(Share([[group]], group.scored_tokens))
    assert profiler.profiler and profiler.profiler.kineto_results
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> int:
    os.environ.update(CUDA_VISIBLE_DEVICES="", KINETO_LOG_LEVEL="6")  # the profiler would announce each start
    shapes = {
        "responses of 125 tokens": lambda tokens: tokens // 125,
        "8 responses": lambda tokens: 8,
        "1 response": lambda tokens: 1,
    }
    is_linear = True
    with tempfile.TemporaryDirectory() as folder, torchrun_launcher():
        worker = tiny_worker(Path(folder))
        print(f"{'MiB at response tokens':26}" + "".join(f"{tokens:8}" for tokens in SIZES))
        for name, responses in shapes.items():
            peaks = [peak_bytes(worker, responses(tokens), tokens // responses(tokens)) for tokens in SIZES]
            print(f"{name:26}" + "".join(f"{peak / 2**20:8.0f}" for peak in peaks), flush=True)
            is_linear &= all(peak / size <= 1.1 * peaks[0] / SIZES[0] for peak, size in zip(peaks, SIZES, strict=True))
    return int(not is_linear)


if __name__ == "__main__":
    sys.exit(main())
