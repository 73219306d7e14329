"""Measure what computing a prompt once saves: forward and backward for 1,024 tokens with 8 replies of 64.

    python -m tools.prompt_sharing [--repeats 3] [--shape small_qwen3_5]

By default, the model has SmolLM2-135M's sizes. Without sharing, each reply has a prompt of its own.
Exits with 1 below 4 times.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from rlcore.cluster import hardware
from rlcore.commands.proofs.random_work import median_seconds, random_groups
from rlcore.core.batch import TrainGroup
from tools.lone_policy import lone_policy
from tools.random_model import random_setup
from tools.shapes import SHAPES

MIN_GAIN = 4.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2_135m")
    options = parser.parse_args()
    repeats, config = options.repeats, SHAPES[options.shape]
    dtype = "bfloat16" if hardware.has_fast_bfloat16(hardware.device_type()) else "float32"
    (group,) = random_groups(1, 1024, 8, 64, config["vocab_size"])
    # A pack would find equal prompts and share them again, so each begins with a token of its own.
    prompts = (np.append(np.int32(number), group.prompt_ids[1:]) for number in range(len(group.samples)))
    apart = [TrainGroup(ids, (sample,)) for ids, sample in zip(prompts, group.samples, strict=True)]
    settings = [f"model.dtype={dtype}", "train.max_tokens_per_microbatch=2200"]
    with tempfile.TemporaryDirectory() as folder, lone_policy(random_setup(Path(folder), config, settings)) as policy:
        policy.compute_gradients(apart[:2], "reinforcement")
        policy.compute_gradients([group], "reinforcement")
        work = (partial(policy.compute_gradients, groups, "reinforcement") for groups in ([group], apart))
        shared, unshared = (median_seconds(each, repeats) for each in work)
    print(f"{dtype}: {shared:.2f} s with sharing, {unshared:.2f} s without: {unshared / shared:.2f} times as fast")
    return int(unshared / shared < MIN_GAIN)


if __name__ == "__main__":
    sys.exit(main())
