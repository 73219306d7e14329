"""Memory, open files and step time over a long run of a tiny model: its last fifth against its second.

python -m tools.soak [--steps 500]
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from statistics import median

import psutil

from tools.tiny_recipe import write_tiny_recipe
from tools.watched_run import WatchedRun

# The low rate keeps the replies' length, and so a step's work, the same.
SETTINGS = ["parallel.pp=2", "optim.lr=1e-6", "checkpoint.every=10", "checkpoint.overlap=true", "eval.every=25"]
LAUNCHERS = {"ray": [], "torchrun": ["--nproc-per-node=2"]}
LARGEST_RATIO = {"memory, MiB": 1.02, "open files": 1.02, "threads": 1.02, "step, ms": 1.15}

Series = dict[str, list[tuple[int, float]]]  # by name: steps and their values


def watch(run: WatchedRun) -> Series:
    """Sums over every process of the run, Ray's own too."""
    series: Series = {name: [] for name in LARGEST_RATIO}
    while run.process.poll() is None:
        time.sleep(2)
        step, processes = len(list(run.run_dir.glob("samples/*"))), run.processes()
        with suppress(psutil.Error):
            memory = (each.memory_info() for each in processes)
            series["memory, MiB"].append((step, sum(info.rss - info.shared for info in memory) / 2**20))
            series["open files"].append((step, sum(each.num_fds() for each in processes)))
            series["threads"].append((step, sum(each.num_threads() for each in processes)))
    if run.process.returncode:
        sys.exit(f"FAILED: {run.output}")
    rows = map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines())
    return series | {"step, ms": [(row["step"], 1000 * row["time/step"]) for row in rows if row["step"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps, grown = parser.parse_args().steps, []
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(write_tiny_recipe(Path(folder))), *SETTINGS, f"train.steps={steps}"]
        for launcher, torchrun in LAUNCHERS.items():
            with closing(WatchedRun(Path(folder, launcher), arguments, torchrun)) as run:
                series = watch(run)
            for name, points in series.items():
                early, late = (median(value for step, value in points if 5 * step // steps == at) for at in (1, 4))
                print(f"{launcher:9}{name:12}{early:8.0f} ->{late:6.0f}   ratio {late / early:.3f}", flush=True)
                grown += [f"{name} on {launcher}"] * (late / early > LARGEST_RATIO[name])
    if grown:
        sys.exit(f"FAILED: not flat: {'; '.join(grown)}")


if __name__ == "__main__":
    main()
