"""Fill one GPU with micro-batches of the size that a run would choose, and compare its memory with the planner's.

    python -m tools.gpu_memory
    python -m tools.gpu_memory --shape qwen3_4b train.recompute=true

Each update has one pack, in which every token is scored. The first is full. The others have ever new lengths, which
fragment the allocator's blocks. Exits with 1 if the memory runs out, or if the peak is over a tenth from the plan.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rlcore.cluster import hardware
from rlcore.commands.proofs.random_work import random_groups
from rlcore.planning.hardware import GIB
from tools.lone_policy import capacity_of, lone_policy
from tools.random_model import random_setup
from tools.shapes import SHAPES

SAMPLES = 8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3_1700m")
    parser.add_argument("--layers", type=int, help="fewer than the model's, for one that outgrows the GPU")
    parser.add_argument("--updates", type=int, default=12)
    options = parser.parse_intermixed_args()
    if hardware.device_type() != "cuda":
        print("SKIPPED the GPU's memory: there is no GPU")
        return 0
    config = SHAPES[options.shape] | ({"num_hidden_layers": options.layers} if options.layers else {})
    settings = ["model.dtype=bfloat16", "train.max_tokens_per_microbatch=null", *options.overrides]
    with tempfile.TemporaryDirectory() as folder:
        setup = random_setup(Path(folder), config, settings)
        with lone_policy(setup) as policy:
            tokens, generator = policy.balancer.max_tokens, np.random.default_rng(0)
            policy.balancer = replace(policy.balancer, enough_tokens=tokens)
            # The first update makes Adam's state, so the full pack comes twice.
            for share in [1, 1, *generator.uniform(0.5, 1, options.updates), 1]:
                groups = random_groups(1, 1, SAMPLES, int(share * tokens) // SAMPLES, config["vocab_size"])
                policy.compute_gradients(groups, "reinforcement").result()
                policy.apply_gradients(1e-6).result()
            (free, total), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    planned, peak = capacity_of(setup, "cuda", total).peak(tokens), torch.cuda.max_memory_allocated()
    print(
        f"{tokens:,} tokens: planned {planned / GIB:.1f} GiB, allocated {peak / GIB:.1f}, "
        f"reserved {torch.cuda.max_memory_reserved() / GIB:.1f}, "
        f"outside PyTorch {(total - free - reserved) / GIB:.1f}; "
        f"the allocator ran short and emptied its cache {torch.cuda.memory_stats()['num_alloc_retries']} times"
    )
    return int(abs(peak / planned - 1) > 0.1)


if __name__ == "__main__":
    sys.exit(main())
