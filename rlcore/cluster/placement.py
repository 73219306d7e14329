"""Fitting a recipe's ranks to the devices that there are."""

import math
from dataclasses import dataclass

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import layout_for


@dataclass(frozen=True)
class Devices:
    kind: str  # "cuda" or "cpu"
    per_node: tuple[int, ...] | None = None  # None for this machine's cores, which any number of ranks can share
    are_processes: bool = False  # torchrun has started a rank on each

    @property
    def count(self) -> int:
        return sum(self.per_node or ())


def place(recipe: Recipe, model: Architecture, devices: Devices) -> Placement:
    """Fills in `parallel.dp` and `rollout.replicas`, and refuses what the devices cannot hold."""
    parallel, rollout = recipe.parallel, recipe.rollout
    colocated, per_copy = rollout.placement == "colocated", parallel.tp * parallel.pp
    if devices.are_processes and not colocated:
        raise UserError("rollout.placement=separate needs Ray; start it with `rlcore train`, without torchrun")
    to_fill = devices.count if devices.kind == "cuda" or devices.are_processes else 0
    if colocated:
        step = math.lcm(per_copy, rollout.tp)
        dp = parallel.dp or max(1, to_fill // step) * step // per_copy
        replicas, spare = divmod(dp * per_copy, rollout.tp)
        if spare or rollout.replicas not in (None, replicas):
            raise UserError(
                f"colocated engines share the trainer's {dp * per_copy} rank(s), so rollout.tp x rollout.replicas "
                "must equal that; change them or parallel.dp, or set rollout.placement=separate"
            )
    else:
        for_engines = rollout.replicas * rollout.tp if rollout.replicas else max(rollout.tp, to_fill // 2)
        dp = parallel.dp or max(1, (to_fill - for_engines) // per_copy)
        replicas = rollout.replicas or max(1, (to_fill - dp * per_copy) // rollout.tp)
    placement = Placement(layout_for(parallel, model, dp), rollout.tp, replicas, colocated)
    if devices.are_processes:
        _check_processes(placement, devices)
    elif devices.per_node is not None:
        _check_room(placement, devices, devices.per_node)
    return placement


def _check_processes(placement: Placement, devices: Devices) -> None:
    needed = placement.size
    if any(ranks % placement.engine_tp for ranks in devices.per_node or ()):
        raise UserError(f"rollout.tp={placement.engine_tp} must divide --nproc-per-node: an engine stays on one node")
    if needed != devices.count:
        raise UserError(
            f"parallel.tp x pp x dp = {needed} does not match the number of processes, {devices.count}; "
            f"change the layout, or start torchrun with {needed} in all (--nproc-per-node)"
        )


def _check_room(placement: Placement, devices: Devices, per_node: tuple[int, ...]) -> None:
    unit = "GPU(s)" if devices.kind == "cuda" else "CPU(s)"
    if placement.size > devices.count:
        keys = "parallel.tp x pp x dp" + ("" if placement.colocated else " + rollout.tp x replicas")
        raise UserError(
            f"{keys} needs {placement.size} {unit}, and there are {devices.count}; lower them, or try the layout "
            'on this machine\'s CPUs, with CUDA_VISIBLE_DEVICES="" and no ray.address'
        )
    free = list(per_node)
    for block in sorted(placement.blocks, reverse=True):
        roomiest = free.index(max(free))
        free[roomiest] -= block
        if free[roomiest] < 0:
            raise UserError(
                f"each TP group must stay on one node, and groups of {block} do not fit into nodes with "
                f"{', '.join(map(str, per_node))} {unit}; lower parallel.tp or rollout.tp"
            )
