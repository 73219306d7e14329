"""Time the reference step for rlcore, through its real command, and for TRL, on the same prompts.

    python -m tools.reference_step path/to/gsm8k/train.jsonl
    python -m tools.reference_step path/to/gsm8k/train.jsonl --engine vllm --no-trl

The step: SmolLM2-135M-Instruct in bf16, 4 GSM8K questions x 8 samples x exactly 64 new tokens, no KL, one update.
Without bf16 instructions, both run in fp32, which is then several times faster. Exits with 1 if rlcore is less than
3.5 times as fast.
"""

import argparse
import json
import os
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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, LR = 4, 8, 64, 1e-6
MIN_SPEEDUP = 3.5
DTYPE = "bfloat16" if hardware.has_fast_bfloat16(hardware.device_type()) else "float32"


class Timing(NamedTuple):
    seconds: list[float]  # of each step; the first is the warm-up
    peak_gib: float

    @property
    def step(self) -> float:
        return median(self.seconds[1:])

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
    rows = reference_run(data, steps, scratch, {"rollout.engine": engine})
    for phase in ("rollout", "reward", "update", "weight_sync"):
        print(f"rlcore time/{phase}: {median(row[f'time/{phase}'] for row in rows[1:]):.2f} s")
    print(f"rlcore perf/mfu: {median(row['perf/mfu'] for row in rows[1:]):.0%}")
    print(f"mean prompt: {sum(row['rollout/seq_len'] for row in rows[1:]) / (steps - 1) - NEW_TOKENS:.0f} tokens")
    return Timing([row["time/step"] for row in rows], rows[-1]["perf/peak_memory_gib"])


def time_trl(data: Path, steps: int, scratch: Path, attention: str, microbatch: int) -> Timing:
    questions = [row["question"] for _, row in read_rows(DataConfig(path=str(data)), "data")]
    order = Order(len(questions), seed=0)
    in_rlcores_order = [questions[order.row_at(draw)] for draw in range(steps * PROMPTS)]
    job = scratch / "trl.json"
    job.write_text(json.dumps({"questions": in_rlcores_order, "attention": attention, "microbatch": microbatch}))
    # rlcore makes glibc keep freed memory, so TRL gets the same.
    environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0"}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    subprocess.run([sys.executable, "-m", "tools.reference_step_trl", job], check=True, env=environment)
    return Timing(**json.loads(job.with_suffix(".result").read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one warm-up step")
    parser.add_argument("--engine", default="auto", choices=["auto", "builtin", "vllm"], help="rlcore's rollout.engine")
    parser.add_argument("--no-trl", action="store_true", help="time only rlcore, in an environment without TRL")
    parser.add_argument("--trl-attention", default="eager", choices=["eager", "sdpa"])
    parser.add_argument("--trl-microbatch", type=int, default=4, choices=[1, 2, 4, 8, 16, 32])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours = time_rlcore(options.data, options.steps + 1, Path(scratch), options.engine)
        if options.no_trl:
            print(f"rlcore {ours}, in {DTYPE}")
            return 0
        trl = time_trl(options.data, options.steps + 1, Path(scratch), options.trl_attention, options.trl_microbatch)
    print(f"rlcore's peak memory is {ours.peak_gib / trl.peak_gib:.2f} times TRL's")
    for name, timing in {"rlcore": ours, "TRL": trl}.items():
        print(f"{name:7}{timing}")
    print(f"rlcore is {trl.step / ours.step:.2f} times as fast, in {DTYPE}")
    return int(trl.step / ours.step < MIN_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
