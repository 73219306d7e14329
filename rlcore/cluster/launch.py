"""Choosing the launcher. Under torchrun, the ranks other than 0 only serve."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch.distributed as dist

from rlcore.cluster.hardware import unusable_gpus
from rlcore.cluster.launcher import Launcher
from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.cluster.watchdog import watched_rank
from rlcore.cluster.world import joined_world
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.stop import StopRequest
from rlcore.core.torchrun import hosts_controller, started_by_torchrun

Result = TypeVar("Result")


def launcher_for(recipe: Recipe, stop: StopRequest | None = None) -> AbstractContextManager[Launcher]:
    if recipe.launcher != "torchrun" and not started_by_torchrun():
        return ray_launcher(recipe.ray, recipe.run.deadline)
    of_ray = {"ray.address": recipe.ray.address, "ray.device": recipe.ray.device != "auto"}
    for setting in (name for name, is_set in (of_ray | {"launcher=ray": recipe.launcher == "ray"}).items() if is_set):
        raise UserError(f"{setting} does not go with torchrun; drop one of them")
    return torchrun_launcher(recipe.run.deadline, stop)


def unused_gpus(recipe: Recipe, launcher: Launcher) -> str | None:
    """Why the ranks are on CPUs though this machine has GPUs, if that was not asked for."""
    is_by_default = launcher.devices.kind == "cpu" and recipe.ray.device == "auto" and not recipe.ray.address
    return unusable_gpus() if is_by_default else None


def serve() -> None:
    with torchrun_launcher() as rank:
        rank.serve()


def on_the_controller(work: Callable[[], Result]) -> Result:
    """Under torchrun, every rank calls this, and gets rank 0's result."""
    if not started_by_torchrun():
        return work()
    with watched_rank(), joined_world():
        results: list[Any] = [None]
        if hosts_controller():
            results[0] = work()
        else:
            serve()
        dist.broadcast_object_list(results)
    return cast(Result, results[0])
