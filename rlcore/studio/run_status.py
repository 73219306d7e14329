"""What the table of runs says about one run. It reads only small files and the end of the metrics, at any length."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from rlcore.core.errors import UserError
from rlcore.formats.checkpoint import by_step
from rlcore.run.folder import MARKER_FILE, RunFolder
from rlcore.run.log import METRICS_FILE, last_metrics

Stamp = tuple[int, int] | None
ENDED_EARLY = ("failed", "died", "stopped")


@dataclass(frozen=True)
class RunStatus:
    state: str  # starting, running, finished, unreadable, or one of ENDED_EARLY
    step: int = 0  # the last that has finished
    last_step: int | None = None  # that the recipe asks for
    algorithm: str = ""
    scores: dict[str, float | None] = field(default_factory=dict)  # the latest of each
    incomplete: frozenset[str] = frozenset()  # the scores of evaluations that have left samples out
    updated: float | None = None  # as a `time.time()`
    cause: str = ""  # of an early end, or of being unreadable

    @property
    def label(self) -> str:
        return f"{self.state} before its first step" if self.state in ENDED_EARLY and not self.step else self.state


def stamp_of(file: Path) -> Stamp:
    """A key for caches, which changes whenever the file does."""
    with suppress(OSError):
        found = file.stat()
        return found.st_mtime_ns, found.st_size
    return None


def status_of(run: Path) -> RunStatus:
    try:
        folder = RunFolder.existing(run)
        state, cause = _state_of(folder)
    except UserError as error:
        return RunStatus("unreadable", cause=str(error))
    written = stamp_of(run / METRICS_FILE)
    row, evaluation = _latest(run, written)
    algorithm, last_step = _plan(folder.recipe, stamp_of(folder.recipe))
    step, updated = row.get("step", 0), written or stamp_of(run / MARKER_FILE)
    held_out = {name: evaluation[name] for name in held_out_scores(list(evaluation))}
    return RunStatus(
        "starting" if state == "running" and not step else state,
        step,
        last_step,
        algorithm,
        {name: row[name] for name in training_scores(list(row))} | held_out,
        frozenset(name for name in held_out if evaluation.get(f"{name.rpartition('/')[0]}/incomplete")),
        updated[0] / 1e9 if updated else None,
        cause,
    )


def training_scores(metrics: list[str]) -> list[str]:
    """What a run tries to improve. Distillation may have no reward, and SFT and DPO have only their loss."""
    return [name for name in ("rollout/reward", "actor/teacher_kl") if name in metrics] or [
        name for name in metrics if name == "actor/loss"
    ]


def held_out_scores(metrics: list[str]) -> list[str]:
    """One for each evaluation set."""
    sets = dict.fromkeys(name.split("/")[1] for name in metrics if name.startswith("eval/"))
    scores = ([f"eval/{name}/{kind}" for kind in ("reward", "loss")] for name in sets)
    return [found for own in scores if (found := next((name for name in own if name in metrics), None))]


def resume_point(run: Path) -> str:
    if saved := by_step(run):
        return f"Its newest checkpoint is of step {max(saved)}."
    return "It has no checkpoint yet, so it will start from the beginning."


def _state_of(folder: RunFolder) -> tuple[str, str]:
    holder, state = folder.holder, folder.state
    if state == "failed" and (failure := folder.failure):
        return state, failure.message
    if state != "stopped":
        return state, ""
    if holder and holder == folder.holder:  # else it has started or left while this looked
        return "died", f"It was killed, or its machine was lost: {holder} is gone and has left no error."
    return state, "It has left no error. A signal or a time limit stops a run in this way."


@lru_cache(maxsize=4096)
def _latest(run: Path, _: Stamp) -> tuple[dict[str, Any], dict[str, Any]]:
    return last_metrics(run), last_metrics(run, "eval/")


@lru_cache(maxsize=4096)
def _plan(recipe: Path, _: Stamp) -> tuple[str, int | None]:
    """The algorithm and the last step. Loading the whole recipe of each run in the folder would take too long."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        match yaml.load(recipe.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            case {"algorithm": {"name": str(name)}, "train": {"steps": int(steps)}, "sft": {"steps": int(warm_up)}}:
                return name, warm_up + steps
            case {"algorithm": {"name": str(name)}, "train": {"steps": int(steps)}}:
                return name, steps
    return "", None
