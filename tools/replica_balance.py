"""How long 64 engine replicas of unequal speed wait for the controller, or for each other. The ranks are stand-ins.

    python -m tools.replica_balance [--prompts 512]

The slowest replica takes twice as long for a decode step as the fastest. Reply lengths are log-normal, with a median
of 300 tokens and a limit of 4,000. Exits with 1 if a synchronous rollout takes over 1.1 times its busiest replica's
own work, or if an asynchronous run keeps the replicas less than 90% busy between its first and its last batches.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlcore.core.engine import Request
from rlcore.run.log import read_metrics
from rlcore.run.train import train
from tools.stand_in_cluster import StandInLauncher, Workload, stand_in_recipe

REPLICAS, LONGEST, STALENESS, STEPS = 64, 4_000, 2, 9
MAX_ROLLOUT_FACTOR, MIN_BUSY = 1.1, 0.9


def _length_of(request: Request) -> int:
    return min(LONGEST, 1 + int(np.random.default_rng(list(request.stream)).lognormal(np.log(300), 1.0)))


def _step_seconds(replica: int, running: int) -> float:
    """A stand-in's step is 50 tokens. As on a GPU, a part of its time does not depend on the batch."""
    return (0.06 + 0.003 * running) * (1 + replica / (REPLICAS - 1))


def run(prompts: int, *overrides: str) -> tuple[list[dict[str, Any]], StandInLauncher]:
    work = Workload(_length_of, 50, 256, _step_seconds, update_seconds=3.0, sync_seconds=0.1)
    launcher, separate = StandInLauncher(work), ["rollout.placement=separate", f"rollout.replicas={REPLICAS}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        recipe = stand_in_recipe(Path(folder), prompts, LONGEST, *separate, *overrides)
        return read_metrics(train(recipe, "balance", launcher).path).rows, launcher


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=int, default=512)
    prompts = parser.parse_args(arguments).prompts
    (row,), launcher = run(prompts, "train.steps=1")
    work = [sum(end - start for start, end in engine.steps) for engine in launcher.engines]
    factor = row["time/rollout"] / max(work)
    print(
        f"synchronous: the rollout takes {row['time/rollout']:.1f} s, or {factor:.3f} times its busiest replica's work"
    )
    print(f"             they are busy for {fmean(work) / row['time/step']:.0%} of the step's {row['time/step']:.1f} s")
    rows, _ = run(prompts, f"train.steps={STEPS}", f"rollout.max_staleness={STALENESS}")
    steady = rows[1:-STALENESS]  # the first step fills the queue, and in the last ones no new groups start
    busy = 1 - sum(row["time/engine_wait"] for row in steady) / sum(row["time/step"] for row in steady)
    print(f"asynchronous: they are busy for {busy:.0%} of a step's {fmean(row['time/step'] for row in steady):.1f} s")
    return int(factor > MAX_ROLLOUT_FACTOR or busy < MIN_BUSY)


if __name__ == "__main__":
    sys.exit(main())
