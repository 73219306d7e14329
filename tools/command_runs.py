"""Timed runs of the real command on the quick start's prompts, with replies of a fixed length."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from rlcore.commands.proofs.jitter import JITTER
from rlcore.run.log import read_metrics

Rows = list[dict[str, Any]]  # each step's metrics


def timed_run(steps: int, prompts: int, samples: int, new_tokens: int, *changes: str) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            *("eval.sets={}", "checkpoint.enabled=false", "optim.lr=1e-6", f"run.dir={folder}"),
            *("rollout.engine=builtin", "rollout.ignore_eos=true", f"rollout.max_new_tokens={new_tokens}"),
            *(f"train.steps={steps}", f"train.prompts_per_step={prompts}", f"algorithm.group_size={samples}"),
            *(f"reward.name={JITTER}", "rollout.temperature=2"),  # so that siblings differ
        ]
        command = [sys.executable, "-m", "rlcore", "train", "quickstart", *settings, *changes]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return read_metrics(Path(folder)).rows


def mean(rows: Rows, name: str) -> float:
    return fmean(row.get(name, 0) for row in rows)


def throughput(rows: Rows) -> float:
    return fmean(row["perf/tokens_per_second"] * row["time/step"] for row in rows) / mean(rows, "time/step")


def side_by_side(run: Callable[[], Rows]) -> list[Rows]:
    """Without their first and last steps, since the two do not start and end quite together."""
    with ThreadPoolExecutor() as threads:
        return [each.result()[1:-1] for each in [threads.submit(run), threads.submit(run)]]
