"""A run's folder. docs/runs.md describes its format."""

import json
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlcore import __version__
from rlcore.core.errors import UserError
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics
from rlcore.monitor.tensorboard_log import tensorboard_log

FORMAT_VERSION = 1
MAX_SAVED_SAMPLES = 256


@dataclass(frozen=True)
class RunFolder:
    path: Path
    log_to_tensorboard: Callable[[int, Metrics], None]

    @property
    def final(self) -> Path:
        return self.path / "final"

    @contextmanager
    def probe(self) -> Iterator[Path]:
        """A file with a new name. A node that sees it sees this folder, not another one at the same path."""
        file = self.path / f".probe-{secrets.token_hex(8)}"
        file.touch()
        try:
            yield file
        finally:
            file.unlink()

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        self.log_to_tensorboard(step, metrics)

    def write_samples(self, step: int, groups: Sequence[Group]) -> None:
        """The first groups of a step are a fair selection, since the prompts come shuffled."""
        rows = [
            {
                "group": group.draw,
                "prompt": group.prompt,
                "response": sample.response,
                "prompt_ids": group.prompt_ids.tolist(),
                "response_ids": sample.trajectory.ids.tolist(),
                "finish_reason": sample.trajectory.finish_reason,
                "reward": sample.score.reward if sample.score else None,
            }
            for group in groups[: max(1, MAX_SAVED_SAMPLES // len(groups[0].samples))]
            for sample in group.samples[:MAX_SAVED_SAMPLES]
        ]
        (self.path / "samples").mkdir(exist_ok=True)
        (self.path / "samples" / f"step_{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def default_path(recipe_name: str) -> Path:
    job = os.environ.get("SLURM_JOB_ID") or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    return Path("runs", f"{recipe_name}-{job}")


@contextmanager
def claim(path: Path, recipe_yaml: str) -> Iterator[RunFolder]:
    """Take a new or empty folder. A run that ends before it has any result leaves it empty again."""
    marker, recipe, events = path / "run.json", path / "recipe.yaml", path / "tensorboard"
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise FileExistsError
        with marker.open("x") as file:  # of two runs that got this far, one fails here
            json.dump({"format": FORMAT_VERSION, "rlcore": __version__}, file)
    except FileExistsError:
        raise UserError(f"run.dir={path} is already in use; choose a new or empty folder") from None
    except OSError as error:
        raise UserError(f"run.dir={path} cannot be written: {error.strerror}") from None
    try:
        recipe.write_text(recipe_yaml, encoding="utf-8")
        with tensorboard_log(events) as log:
            yield RunFolder(path, log)
    finally:
        if set(path.glob("*")) <= {marker, recipe, events}:
            shutil.rmtree(events, ignore_errors=True)
            recipe.unlink(missing_ok=True)
            marker.unlink(missing_ok=True)
