"""Measure the update of a random model on one GPU, in bf16: with each kernel library there is, and with transformers.

    python -m tools.gpu_update
    python -m tools.gpu_update --shape qwen3_8b --layers 8

An update is the forward pass, the backward pass and the optimizer's step. A case that fails is reported, and the others
still run. Exits with 1 after a failure, or if an H100 stays under 33% MFU with Qwen3-0.6B at 2,048 tokens per sequence.
"""

import argparse
import gc
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from rlcore.cluster import hardware
from rlcore.commands.proofs.random_work import Throughput, random_groups, update_throughput
from rlcore.core.batch import TrainGroup
from tools.gpu_profile import print_profile
from tools.gpu_update_transformers import TransformersUpdate
from tools.lone_policy import lone_policy
from tools.random_model import random_setup
from tools.shapes import SHAPES

H100_TARGET, JUDGED = 0.33, "2,048 tokens"
REPEATS, SIBLINGS = 5, 8

Measure = Callable[[list[TrainGroup]], Throughput]


def workloads(lengths: list[int], tokens: int, vocab: int) -> dict[str, list[TrainGroup]]:
    """Sequences that share nothing, at each length. Then, at the first, groups whose prompt is half of a sequence."""
    apart = {f"{n:,} tokens": random_groups(max(1, tokens // n), n // 8, 1, n - n // 8, vocab) for n in lengths}
    half = lengths[0] // 2
    shared = random_groups(max(1, tokens // (2 * half * SIBLINGS)), half, SIBLINGS, half, vocab)
    return apart | {f"{half:,} + {SIBLINGS} x {half:,}": shared}


def contestants(options: argparse.Namespace, folder: Path, device: str) -> Iterator[tuple[str, Measure]]:
    """Each has the GPU to itself."""
    config = SHAPES[options.shape] | ({"num_hidden_layers": options.layers} if options.layers else {})
    for kernels in hardware.usable_kernels(hardware.this_machine(device)):
        settings = ["model.dtype=bfloat16", f"model.kernels={kernels}", "train.max_tokens_per_microbatch=null"]
        with lone_policy(random_setup(folder, config, [*settings, *options.overrides])) as policy:
            print(f"micro-batches of up to {policy.balancer.max_tokens:,} tokens")
            yield f"rlcore, {kernels}", partial(update_throughput, policy, repeats=REPEATS)
    if not options.no_transformers:
        yield "transformers", partial(TransformersUpdate(folder, torch.device(device)).throughput, repeats=REPEATS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3_600m", help="`tiny` also runs on CPUs")
    parser.add_argument("--layers", type=int, help="fewer than the model's, for one that outgrows the GPU")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 16_384])
    parser.add_argument("--tokens", type=int, default=65_536, help="of one update")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also show where the GPU's time goes")
    options, device, has_failed, best = parser.parse_intermixed_args(), hardware.device_type(), False, 0.0
    if device == "cpu" and options.shape != "tiny":
        print("SKIPPED the GPU benchmark: there is no GPU")
        return 0
    cases = workloads(options.lengths, options.tokens, SHAPES[options.shape]["vocab_size"])
    with tempfile.TemporaryDirectory() as folder:
        for name, measure in contestants(options, Path(folder), device):
            for case, groups in cases.items():
                _forget_memory(device)
                try:
                    speed = measure(groups)
                except Exception:
                    has_failed = True
                    print(f"FAILED {name} at {case}:\n{traceback.format_exc()}")
                    continue
                print(f"{name:28}{case:20}{speed}", flush=True)
                if options.profile and name != "transformers":
                    print_profile(partial(measure, groups), updates=1 + REPEATS)
                best = max(best, speed.mfu if case == JUDGED and name != "transformers" else 0)
    is_judged = device == "cuda" and "H100" in torch.cuda.get_device_name() and JUDGED in cases
    return int(has_failed or (is_judged and options.shape == "qwen3_600m" and best < H100_TARGET))


def _forget_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    sys.exit(main())
