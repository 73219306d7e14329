"""How a run was started, as far as its saved recipe does not say, and how to start it again."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from rlcore.config.keys import as_typed, walk
from rlcore.config.schema import Recipe
from rlcore.core.function_objects import Passed, Pickled
from rlcore.core.torchrun import started_by_torchrun
from rlcore.core.urls import without_passwords


@dataclass(frozen=True)
class Launch:
    """As run.json keeps it. The defaults stand for a run of an earlier release, which has not recorded it."""

    overrides: list[str] = field(default_factory=list)  # of `ray`, which the saved recipe leaves out
    torchrun_ranks: int = 0  # on each node; 0 without torchrun
    torchrun_nodes: int = 0
    needs_its_program: bool = False  # that has its own loop, or has passed functions as objects

    @classmethod
    def of_this_process(cls, recipe: Recipe, *, has_own_loop: bool) -> "Launch":
        overrides = [
            without_passwords(f"{key}={as_typed(value)}")
            for key, value, entry, _ in walk(recipe.ray, "ray.")
            if value != entry.default
        ]
        world = int(os.environ["WORLD_SIZE"]) if started_by_torchrun() else 0
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", world)) if world else 0
        values = [setting.value for setting in walk(recipe)]
        has_objects = any(isinstance(item, Passed | Pickled) for value in values for item in _items(value))
        return cls(overrides, ranks, world // ranks if ranks else 0, has_own_loop or has_objects)

    def how_to_resume(self, run: Path) -> tuple[str, str]:
        """An instruction, and the command or the setting to which it refers. They hold in any working folder."""
        run = run.absolute()
        if self.needs_its_program:
            return "Start its Python program again, with this setting:", f"run.dir={run}"
        arguments = shlex.join([str(run / "recipe.yaml"), f"run.dir={run}", *self.overrides])
        if self.torchrun_nodes > 1:
            return (
                f"It ran on {self.torchrun_nodes} nodes. Submit this with launch/slurm.sh, or run it on each node with "
                "NODES, NODE_RANK and HEAD set:",
                f"launch/torchrun.sh {arguments}",
            )
        torchrun = f"python -m rlcore.cluster.torchrun --nproc-per-node={self.torchrun_ranks} -m "
        return "This command resumes it:", f"{torchrun if self.torchrun_ranks else ''}rlcore train {arguments}"


def _items(value: object) -> list[object]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
