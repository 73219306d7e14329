"""Runs of a few steps on a random model, stopped and resumed on the way."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlcore.cluster.launch import Launcher
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.monitor.console import without_advice
from rlcore.run.folder import RunFolder
from rlcore.run.log import read_metrics
from rlcore.run.train import train


def train_in_parts(recipe: Recipe, last_steps: Sequence[int], name: str, launcher: Launcher | None = None) -> RunFolder:
    """Each part has new workers, and resumes from the checkpoint of the one before."""
    for steps in last_steps:
        with without_advice():
            folder = train(replace(recipe, train=replace(recipe.train, steps=steps)), name, launcher)
        _check_metrics(folder.path, name)
    return folder


def _check_metrics(run: Path, name: str) -> None:
    """What a run only warns of."""
    for row in read_metrics(run).rows:
        for metric, value in row.items():
            if metric.endswith("/reward_failures") and value:
                raise UserError(f"the {name} has failed: {metric} is {value}; the warning above has the cause")
            if metric.endswith(("/grad_norm", "/loss")) and not math.isfinite(math.nan if value is None else value):
                raise UserError(f"the {name} has failed: {metric} is not finite at step {row['step']}")
