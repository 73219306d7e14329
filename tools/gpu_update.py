"""Measure the update of a random model of Qwen3-0.6B's sizes on one GPU, in bf16, with each kernel library there is.

    python -m tools.gpu_update

No prompt is shared. A case that fails is reported, and the others still run. Exits with 1 after a failure, or if an
H100 stays under 30,000 tokens/s at 2,048 tokens per sequence.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from rlcore.cluster import hardware
from rlcore.cluster.hardware import choose_kernels
from rlcore.commands.proofs.random_work import update_throughput
from rlcore.config.schema.models import ModelConfig
from rlcore.core.errors import UserError
from tools.lone_policy import lone_policy
from tools.random_model import random_setup
from tools.shapes import SHAPES

H100_TARGET = 30_000


def measure(shape: str, kernels: str, length: int, tokens: int) -> float:
    config = SHAPES[shape]
    settings = ["model.dtype=bfloat16", f"model.kernels={kernels}", "train.max_tokens_per_microbatch=16384"]
    with tempfile.TemporaryDirectory() as folder, lone_policy(random_setup(Path(folder), config, settings)) as policy:
        speed = update_throughput(policy, max(1, tokens // length), length, config["vocab_size"], repeats=5)
    print(f"{kernels:19}{length:7,}: {speed}")
    return speed.tokens_per_second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3_600m", help="`tiny` also runs on CPUs")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 16_384])
    parser.add_argument("--tokens", type=int, default=65_536, help="of one update")
    options, device, has_failed = parser.parse_args(), hardware.device_type(), False
    if device == "cpu" and options.shape != "tiny":
        print("SKIPPED the GPU benchmark: there is no GPU")
        return 0
    best = dict.fromkeys(options.lengths, 0.0)
    for kernels in ("pytorch", "transformer_engine", "apex"):
        try:
            choose_kernels(ModelConfig(kernels=kernels), hardware.this_machine(device))
        except UserError as obstacle:
            print(f"SKIPPED {obstacle}")
            continue
        for length in options.lengths:
            try:
                best[length] = max(best[length], measure(options.shape, kernels, length, options.tokens))
            except Exception:
                has_failed = True
                print(f"FAILED {kernels} at {length} tokens:\n{traceback.format_exc()}")
    is_judged = device == "cuda" and "H100" in torch.cuda.get_device_name() and options.shape == "qwen3_600m"
    return int(has_failed or (is_judged and best.get(2048, H100_TARGET) < H100_TARGET))


if __name__ == "__main__":
    sys.exit(main())
