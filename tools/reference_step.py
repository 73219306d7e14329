"""Time the reference step for rlcore, through its real command, and for TRL, on the same prompts.

    python -m tools.reference_step path/to/gsm8k/train.jsonl --trl-python .venv-vllm/bin/python
    python -m tools.reference_step path/to/gsm8k/train.jsonl --engine vllm --no-trl

The step: SmolLM2-135M-Instruct in bf16, 4 GSM8K questions x 8 samples x exactly 64 new tokens, no KL, one update.
Without bf16 instructions, both run in fp32, which is then several times faster. Exits with 1 if rlcore is less than
4 times as fast in bf16, or 3.2 times in fp32.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rlcore.cluster import hardware
from rlcore.commands.proofs.jitter import JITTER
from rlcore.config.schema.tasks import DataConfig
from rlcore.data.order import Order
from rlcore.data.sources import read_rows
from rlcore.run.log import read_metrics
from tools.traced_products import traced_products
from tools.trl_options import TrlOptions, add_trl_flags, chosen_trl_options, start_trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, LR = 4, 8, 64, 1e-6
MIN_SPEEDUP = {"bfloat16": 4.0, "float32": 3.2}
# The reply tokens alone: 2 for each parameter in generation, and 6 in the update. The first follows from the prompt.
LEAST_FLOPS = 8 * 134.5e6 * PROMPTS * SAMPLES * (NEW_TOKENS - 1)
TRL_FASTEST = TrlOptions(generation="vllm-compiled", attention="sdpa", microbatch=4)
DTYPE = "bfloat16" if hardware.has_fast_bfloat16(hardware.device_type()) else "float32"


class Timing(NamedTuple):
    seconds: list[float]  # of each step; the first is the warm-up
    peak_gib: float

    @property
    def step(self) -> float:
        return median(self.seconds[1:])

    @property
    def is_steady(self) -> bool:
        """Another job on the same cores can make a step several times slower, which would decide the race."""
        return self.step < 1.25 * min(self.seconds)

    def __str__(self) -> str:
        each = " ".join(f"{seconds:.1f}" for seconds in self.seconds)
        return f"{self.step:6.1f} s per step ({each}), peak {self.peak_gib:.2f} GiB"


def reference_run(data: Path, steps: int, scratch: Path, changes: dict[str, str]) -> list[dict[str, Any]]:
    """Each step's metrics."""
    settings = {
        "model.path": MODEL,
        "model.dtype": DTYPE,
        "data.path": data,
        "data.system_prompt": "null",
        "reward.name": JITTER,
        "algorithm.group_size": SAMPLES,
        "rollout.max_new_tokens": NEW_TOKENS,
        "rollout.ignore_eos": "true",
        "parallel.dp": 1,
        "train.prompts_per_step": PROMPTS,
        "train.steps": steps,
        "optim.lr": LR,
        "optim.warmup_steps": 0,
        "checkpoint.enabled": "false",
        "run.dir": scratch / "run",
    }
    overrides = [f"{key}={value}" for key, value in (settings | changes).items()]
    subprocess.run([sys.executable, "-m", "rlcore", "train", "gsm8k", *overrides], check=True)
    rows = read_metrics(scratch / "run").rows
    assert all(row["rollout/response_len"] == NEW_TOKENS and row["rollout/zero_advantage_ratio"] == 0 for row in rows)
    return rows


def time_rlcore(data: Path, steps: int, scratch: Path, engine: str) -> Timing:
    """On CPUs, one more step is traced. It is not timed, since a trace slows all that lies between the products."""
    traced = [steps + 1] if hardware.device_type() == "cpu" else []
    changes = {"rollout.engine": engine, "run.profile_steps": str(traced)}
    rows = reference_run(data, steps + len(traced), scratch, changes)[:steps]
    for phase in ("rollout", "reward", "update", "weight_sync"):
        print(f"rlcore time/{phase}: {median(row[f'time/{phase}'] for row in rows[1:]):.2f} s")
    print(f"rlcore perf/mfu: {median(row['perf/mfu'] for row in rows[1:]):.0%}")
    print(f"mean prompt: {sum(row['rollout/seq_len'] for row in rows[1:]) / (steps - 1) - NEW_TOKENS:.0f} tokens")
    return Timing([row["time/step"] for row in rows], rows[-1]["perf/peak_memory_gib"])


def time_trl(data: Path, steps: int, scratch: Path, options: TrlOptions) -> Timing:
    questions = [row["question"] for _, row in read_rows(DataConfig(path=str(data)), "data")]
    order = Order(len(questions), seed=0)
    in_rlcores_order = [questions[order.row_at(draw)] for draw in range(steps * PROMPTS)]
    if status := start_trl("tools.reference_step_trl", options, {"questions": in_rlcores_order}, scratch).wait():
        sys.exit(f"error: TRL ended with status {status}")
    return Timing(**json.loads((scratch / "timing.json").read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one warm-up step")
    parser.add_argument("--engine", default="auto", choices=["auto", "builtin", "vllm"], help="rlcore's rollout.engine")
    parser.add_argument("--no-trl", action="store_true", help="time only rlcore, in an environment without TRL")
    add_trl_flags(parser, TRL_FASTEST)
    flags = parser.parse_args()
    if flags.steps < 1:
        parser.error("--steps must be at least 1")
    options = None if flags.no_trl else chosen_trl_options(parser, flags)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ours = time_rlcore(flags.data, flags.steps + 1, scratch, flags.engine)
        products = [traced_products(trace) for trace in scratch.glob("run/traces/*/rank_0.json.gz")]
        trl = time_trl(flags.data, flags.steps + 1, scratch, options) if options else None
    print(f"rlcore {ours}, in {DTYPE}")
    for own in products:
        print(f"       {own}: {own.seconds / ours.step:.0%} of the step")
        if own.flops < LEAST_FLOPS:
            print("       that is less than the step needs: tools/traced_products.py misses a kernel's products")
    if not trl:
        return 0
    print(f"TRL    {trl}, with {options}")
    print(f"rlcore's peak memory is {ours.peak_gib / trl.peak_gib:.2f} times TRL's")
    print(f"rlcore is {trl.step / ours.step:.2f} times as fast; the goal in {DTYPE} is {MIN_SPEEDUP[DTYPE]}")
    if not (ours.is_steady and trl.is_steady):
        sys.exit("error: the steps' times differ too much for this to count; run it on an idle machine")
    return int(trl.step / ours.step < MIN_SPEEDUP[DTYPE])


if __name__ == "__main__":
    sys.exit(main())
