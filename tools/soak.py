"""Whether memory, open files and step time stay flat over a long run of a tiny model.

    python -m tools.soak [--steps 500]

Its last fifth is compared with its second. A machine's speed drifts, so the step time is instead compared with that of
a young run, which shares the cores with the last fifth.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

import psutil

from rlcore.run.log import read_metrics
from tools.tiny_recipe import write_tiny_recipe
from tools.watched_run import WatchedRun

# The low rate keeps the replies' length, and so a step's work, the same.
SETTINGS = ["parallel.pp=2", "optim.lr=1e-6", "checkpoint.every=10", "checkpoint.overlap=true", "eval.every=25"]
LAUNCHERS = {"ray": [], "torchrun": ["--nproc-per-node=2"]}
LARGEST_RATIO = {"memory, MiB": 1.02, "open files": 1.02, "threads": 1.02, "step, ms": 1.15}
_YOUNG_WARM_UP = 10


def soak(folder: Path, arguments: list[str], torchrun: list[str], steps: int) -> dict[str, tuple[float, float]]:
    """Each figure early and late."""
    readings: dict[int, list[dict[str, float]]] = defaultdict(list)  # by fifth
    with ExitStack() as cleanup:
        old, young = cleanup.enter_context(closing(WatchedRun(folder / "old", arguments, torchrun))), None
        while old.process.poll() is None:
            time.sleep(2)
            with suppress(psutil.Error):
                readings[5 * _step(old) // steps].append(_resources(old))
            if young is None and _step(old) > 0.7 * steps:
                young = cleanup.enter_context(closing(WatchedRun(folder / "young", arguments, torchrun)))
        if old.process.returncode or young is None:
            sys.exit(f"FAILED: {old.output}")
        window = _ended_at(young, _YOUNG_WARM_UP), _ended_at(old, steps)
        times = _step_ms(young, *window), _step_ms(old, *window)
    early, late = ({name: median(each[name] for each in readings[at]) for name in readings[at][0]} for at in (1, 4))
    return {name: (early[name], late[name]) for name in early} | {"step, ms": times}


def _resources(run: WatchedRun) -> dict[str, float]:
    """Sums over every process of the run, Ray's own too."""
    processes = run.processes()
    return {
        "memory, MiB": sum(info.rss - info.shared for info in (each.memory_info() for each in processes)) / 2**20,
        "open files": sum(each.num_fds() for each in processes),
        "threads": sum(each.num_threads() for each in processes),
    }


def _step(run: WatchedRun) -> int:
    return len(list(run.run_dir.glob("samples/*")))


def _ended_at(run: WatchedRun, step: int) -> float:
    """When the step's rollout did."""
    return (run.run_dir / f"samples/step_{step}.jsonl").stat().st_mtime


def _step_ms(run: WatchedRun, begin: float, end: float) -> float:
    rows = read_metrics(run.run_dir).rows[1:]
    return 1000 * median(row["time/step"] for row in rows if begin < _ended_at(run, row["step"]) < end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps, grown = parser.parse_args().steps, []
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(write_tiny_recipe(Path(folder))), *SETTINGS, f"train.steps={steps}"]
        for launcher, torchrun in LAUNCHERS.items():
            (parent := Path(folder, launcher)).mkdir()
            for name, (early, late) in soak(parent, arguments, torchrun, steps).items():
                print(f"{launcher:9}{name:12}{early:8.0f} ->{late:6.0f}   ratio {late / early:.3f}", flush=True)
                grown += [f"{name} on {launcher}"] * (late / early > LARGEST_RATIO[name])
    if grown:
        sys.exit(f"FAILED: not flat: {'; '.join(grown)}")


if __name__ == "__main__":
    main()
