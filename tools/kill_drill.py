"""Kills a run's controller or a worker at random moments, and checks that the run ends as if nothing had happened.

    python -m tools.kill_drill [--kills 50] [--seed 0]

The runs take turns between Ray and torchrun, and between saves that do and do not overlap a rollout. Only after Ray's
controller is killed does the drill give the command again: every other kill, the run must survive by itself.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import cycle, product
from pathlib import Path
from typing import Any

import psutil

from tools.tiny_recipe import write_tiny_recipe
from tools.watched_run import WatchedRun

KILLS_PER_RUN = 5
PATIENCE_SECONDS = 240
SETTINGS = ["parallel.dp=2", "train.steps=16", "checkpoint.every=2", "checkpoint.keep=1"]
LAUNCHERS = {"ray": [], "torchrun": ["--nproc-per-node=2", f"--max-restarts={KILLS_PER_RUN}"]}
# A kill waits for one of these, and then for a random part of these seconds.
MOMENTS = {"start": 8.0, "step": 0.5, "save": 0.05, "final": 0.01}


class DrillFailed(Exception):
    pass


class Killer:
    def __init__(self, run: WatchedRun, launcher: str, dice: random.Random) -> None:
        self._run, self._launcher, self._dice = run, launcher, dice
        self._doomed: set[psutil.Process] = set()  # the ranks that the last kill has hit or cut off

    def strike(self, victim: str, moment: str) -> str | None:
        """Returns the moment that it really hit; None if the run was faster."""
        ranks = self._wait_for(self._new_ranks)
        if ranks and moment != "start":
            pattern = {"step": "samples/*", "save": "checkpoints/saving.*", "final": "final.partial-*"}[moment]
            before = self._written(pattern)
            self._wait_for(lambda: self._written(pattern) - before)
        time.sleep(self._dice.uniform(0, MOMENTS[moment]))
        if not ranks or self._is_finished():
            return None
        is_ray_controller = self._launcher == "ray" and victim == "controller"
        workers = ranks if self._launcher == "ray" else ranks[1:]
        target = psutil.Process(self._run.process.pid) if is_ray_controller else ranks[0]
        (target if victim == "controller" else self._dice.choice(workers)).kill()
        is_saving = any(self._run.run_dir.glob("checkpoints/saving.*"))
        self._doomed = set(ranks)
        if is_ray_controller:
            self._run.process.wait()
            _check_nothing_is_left(self._run)
            self._run.start()
        return "save" if is_saving else "step" if moment == "save" else moment

    def _new_ranks(self) -> list[psutil.Process] | None:
        """Under torchrun, in the order of their ranks."""
        with suppress(psutil.Error, KeyError):
            if self._launcher == "ray":
                ranks = [each for each in self._run.processes() if each.name().startswith("ray::RankActor")]
            else:
                ranks = sorted(psutil.Process(self._run.process.pid).children(), key=lambda it: it.environ()["RANK"])
            return new if len(new := [each for each in ranks if each not in self._doomed]) == 2 else None
        return None

    def _written(self, pattern: str) -> set[tuple[Path, int]]:
        found = set()
        with suppress(FileNotFoundError):
            for path in self._run.run_dir.glob(pattern):
                found.add((path, path.stat().st_mtime_ns if path.is_file() else 0))
        return found

    def _is_finished(self) -> bool:
        marker = self._run.run_dir / "run.json"
        return self._run.process.poll() is not None or bool(
            marker.exists() and json.loads(marker.read_text())["finished_at"]
        )

    def _wait_for(self, find: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := find()) and not self._is_finished():
            if time.monotonic() > deadline:
                raise DrillFailed(f"the run hangs:\n{self._run.output}")
            time.sleep(0.1 if find == self._new_ranks else 0.002)
        return found


def drill(folder: Path, kills: int, seed: int, kills_per_run: int = KILLS_PER_RUN) -> Counter[tuple[str, str, str]]:
    """Counts the kills by launcher, victim and moment."""
    arguments, dice = [str(write_tiny_recipe(folder)), *SETTINGS], random.Random(seed)
    with closing(WatchedRun(folder / "uninterrupted", arguments, LAUNCHERS["torchrun"])) as run:
        expected = _outcome(run)
    hits: Counter[tuple[str, str, str]] = Counter()
    victims = cycle(["worker", "controller"])
    for number, (overlap, launcher) in enumerate(cycle(product([False, True], LAUNCHERS)), 1):
        if hits.total() == kills:
            break
        settings = [*arguments, f"checkpoint.overlap={overlap}", f"run.max_restarts={KILLS_PER_RUN}"]
        moments = dice.choices(list(MOMENTS), [2, 4, 4, 1], k=min(kills_per_run, kills - hits.total()))
        with closing(WatchedRun(folder / f"killed_{number}", settings, LAUNCHERS[launcher])) as run:
            killer = Killer(run, launcher, dice)
            for moment, victim in zip(sorted(moments, key="final".__eq__), victims, strict=False):
                if hit := killer.strike(victim, moment):
                    hits[launcher, victim, hit] += 1
            if differing := [name for name, value in _outcome(run).items() if value != expected.get(name)]:
                raise DrillFailed(f"{differing} differ from the uninterrupted run's:\n{run.output}")
        print(f"run {number}, on {launcher}, equals the uninterrupted one; {hits.total()} kills so far", flush=True)
    return hits


def _outcome(run: WatchedRun) -> dict[str, Any]:
    if run.process.wait(PATIENCE_SECONDS):
        raise DrillFailed(f"the run ended with status {run.process.returncode}:\n{run.output}")
    _check_nothing_is_left(run)
    rows = [json.loads(line) for line in (run.run_dir / "metrics.jsonl").read_text().splitlines()]
    return {
        "weights": (run.run_dir / "final/model.safetensors").read_bytes(),
        "metrics": [{key: row[key] for key in row if not key.startswith(("time/", "perf/"))} for row in rows],
        "samples": {file.name: file.read_bytes() for file in run.run_dir.glob("samples/*")},
        "files": {path.relative_to(run.run_dir) for path in [*run.run_dir.glob("*"), *run.run_dir.glob("check*/*")]},
    }


def _check_nothing_is_left(run: WatchedRun) -> None:
    if survivors := run.survivors():
        raise DrillFailed(f"these processes outlived the run: {survivors}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            hits = drill(Path(folder), options.kills, options.seed)
        except DrillFailed as failure:
            sys.exit(f"FAILED: {failure}")
    print(f"{'kills during':22}", *(f"{moment:>6}" for moment in MOMENTS))
    for launcher, victim in product(LAUNCHERS, ["controller", "worker"]):
        print(f"{f'{launcher} {victim}':22}", *(f"{hits[launcher, victim, moment]:6}" for moment in MOMENTS))


if __name__ == "__main__":
    main()
