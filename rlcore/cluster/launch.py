"""Choosing the launcher, and sharing out the work under torchrun.

torchrun starts the same program on every rank. Rank 0 runs the controller, and the others only serve its calls.
"""

import atexit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol, TypeVar, cast

import torch.distributed as dist

from rlcore.cluster.hardware import unusable_gpus
from rlcore.cluster.network import joined_world
from rlcore.cluster.placement import Devices
from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.cluster.watchdog import watched_rank
from rlcore.config.schema import Recipe
from rlcore.core.errors import RunError, UserError
from rlcore.core.layout import Placement
from rlcore.core.machine import Machine
from rlcore.core.nodes import Node
from rlcore.core.stop import Stopped, StopRequest
from rlcore.core.torchrun import hosts_controller, started_by_torchrun
from rlcore.core.workers import WorkerFactory, WorkerGroup

Result = TypeVar("Result")
_followers: list[ExitStack] = []  # on rank 0, the world in which the other ranks wait for its next launcher
_followers_are_lost = False  # an error has left them inside a launcher, where they hear nothing else


class Launcher(Protocol):
    """Entered as a context by the controller's process. Leaving it ends every process that it started."""

    name: str
    devices: Devices
    machine: Machine  # of the ranks
    restarts_ranks: bool  # whether `end_ranks` works, so that a run can go on after a rank has failed

    def launch(self, placement: Placement, threads: int | None) -> WorkerGroup:
        """The ranks' processes. Those of the last call stay if they fit, since new ones take long to import."""

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        """Launch, and build a worker on every rank, in place of any earlier ones."""

    def end_ranks(self) -> None:
        """After a failure, which may have left them in different collectives. The next launch makes new ones."""

    def nodes(self) -> AbstractContextManager[list[Node]]:
        """Those of the last launch on which it can start helper processes. Leaving the context ends those processes."""


def launcher_for(recipe: Recipe, stop: StopRequest | None = None) -> AbstractContextManager[Launcher]:
    if recipe.launcher != "torchrun" and not started_by_torchrun():
        return ray_launcher(recipe.ray, recipe.run.deadline)
    of_ray = {"ray.address": recipe.ray.address, "ray.device": recipe.ray.device != "auto"}
    for setting in (name for name, is_set in (of_ray | {"launcher=ray": recipe.launcher == "ray"}).items() if is_set):
        raise UserError(f"{setting} does not go with torchrun; remove it, or start `rlcore` without torchrun")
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
    if _followers or _followers_are_lost:
        with program_on_rank_0():
            return work()
    with watched_rank(), joined_world():
        results: list[Any] = [None]
        if hosts_controller():
            results[0] = work()
        else:
            serve()
        dist.broadcast_object_list(results)
    return cast(Result, results[0])


@contextmanager
def program_on_rank_0() -> Iterator[None]:
    """Around a block of the user's code that opens one launcher. Under torchrun, every rank enters it.

    Python cannot skip the body of a `with`. So on the other ranks entering never returns: they serve that launcher and
    every later one of rank 0, and exit when its program ends.
    """
    global _followers_are_lost
    if not started_by_torchrun():
        yield
        return
    if _followers_are_lost:
        raise RunError(
            "under torchrun, the other ranks cannot go on after an error has ended a session; start torchrun again"
        )
    if not hosts_controller():
        with watched_rank(), joined_world():
            while _from_rank_0(None) == "serve":
                serve()
        raise SystemExit(0)
    if not _followers:
        _followers.append(world := ExitStack())
        world.enter_context(watched_rank())
        world.enter_context(joined_world())
        atexit.register(dismiss_followers)
    _from_rank_0("serve")
    try:
        yield
    except Stopped:  # they have left the launcher in good order
        raise
    except BaseException:
        _followers_are_lost = dist.get_world_size() > 1  # torchrun ends them
        _followers.clear()
        raise


def dismiss_followers() -> None:
    if _followers:
        with _followers.pop():
            _from_rank_0("exit")


def _from_rank_0(word: str | None) -> str | None:
    message = [word]
    dist.broadcast_object_list(message)
    return message[0]
