"""How long the studio takes to draw the curves of many long runs: `python -m tools.studio_speed`.

The runs are made up, with as many metrics a step as a real one has. Only the server's share is timed, and it is
compared with reading the same files line by line.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rlcore.run.folder import RunFolder
from rlcore.run.log import METRICS_FILE, read_metrics
from rlcore.studio.curves import curve_of, drawing_of
from rlcore.studio.history import history_of

_SHOWN = ("rollout/reward", "eval/heldout/reward", "actor/entropy", "actor/grad_norm")


def write_run(run: Path, steps: int, seed: int, other_metrics: int = 33) -> None:
    random = np.random.default_rng(seed)
    run.mkdir(parents=True)
    level = 0.2 + (0.3 + 0.04 * seed) * (1 - np.exp(-4 * np.arange(steps + 1) / steps))
    with (run / METRICS_FILE).open("w") as file:
        for step in range(1, steps + 1):
            noise = random.normal(size=3 + other_metrics).tolist()
            row = {"step": step, "rollout/reward": level[step] + 0.02 * noise[0]}
            row |= {"actor/entropy": 1 - level[step] + 0.01 * noise[1], "actor/grad_norm": 1 + 0.1 * noise[2]}
            row |= {f"statistics/another_metric_{number}": value for number, value in enumerate(noise[3:])}
            if step % 100 == 0:
                ends = {"": 0, "_low": -0.03, "_high": 0.03}
                row |= {f"eval/heldout/reward{end}": level[step] + offset for end, offset in ends.items()}
            file.write(json.dumps(row) + "\n")
    RunFolder(run).mark(finished_at=steps)


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, str(seed)) for seed in range(options.runs)]
        for seed, run in enumerate(runs):
            write_run(run, options.steps, seed)

        def draw() -> None:
            for metric in _SHOWN:
                drawing_of({number: curve_of(history_of(run), metric) for number, run in enumerate(runs)})

        plain, first = _seconds(lambda: [len(read_metrics(run).rows) for run in runs]), _seconds(draw)
        for run in runs:
            with (run / METRICS_FILE).open("a") as file:
                file.write(json.dumps({"step": options.steps + 1, "rollout/reward": 0.5}) + "\n")
        later = _seconds(draw)
    print(f"{options.runs} runs of {options.steps:,} steps, {len(_SHOWN)} charts, in CPU seconds")
    print(f"reading the files line by line  {plain:6.2f}")
    print(f"the first drawing               {first:6.2f}  ({first / plain:.2f} of that)")
    print(f"after a new step of each run    {later:6.2f}  ({later / plain:.2f} of that)")


if __name__ == "__main__":
    main()
