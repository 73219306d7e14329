"""Fitting a recipe's ranks to the devices that there are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlcore.config.schema import Recipe
from rlcore.config.schema.experience import RolloutConfig
from rlcore.core.errors import UserError
from rlcore.core.layout import Layout, Placement, Site
from rlcore.core.roles import Role
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import check_has_experts, check_split, layout_for


@dataclass(frozen=True)
class Devices:
    kind: str  # "cuda" or "cpu"
    per_node: tuple[int, ...] | None = None  # None for this machine's cores, which any number of ranks can share
    are_processes: bool = False  # torchrun has started a rank on each
    can_grow: bool = False  # an autoscaler adds nodes when a run asks for more

    @property
    def count(self) -> int:
        return sum(self.per_node or ())


def place(recipe: Recipe, models: Mapping[Role, Architecture], devices: Devices) -> Placement:
    """Fills in `parallel.dp` and `rollout.replicas`, and refuses what the devices cannot hold."""
    if not recipe.generates:
        recipe = replace(recipe, rollout=RolloutConfig())
    sides = recipe.side_models
    apart = {role: side for role, side in sides.items() if side.config.placement == "separate" and role in models}
    separate_keys = [side.key for side in apart.values()] + ["rollout"] * (recipe.rollout.placement == "separate")
    if devices.are_processes and separate_keys:
        raise UserError(
            f"{separate_keys[0]}.placement=separate needs Ray; start it with `rlcore train`, without torchrun"
        )
    layouts = {}
    for role, (key, config, whose, *_) in apart.items():
        check_split(config.parallel, models[role], f"{key}.parallel", whose)
        check_has_experts(config.parallel, models[role], f"{key}.parallel")
        layouts[role] = layout_for(config.parallel, models[role], config.parallel.dp or config.parallel.dp_step)
    to_fill = devices.count if devices.kind == "cuda" or devices.are_processes else 0
    dp, replicas = _fill(recipe, to_fill - sum(layout.world_size for layout in layouts.values()))
    layout = layout_for(recipe.parallel, models["policy"], dp)
    tp, colocated = recipe.rollout.tp, recipe.rollout.placement == "colocated"
    placement = Placement(layout, tp, replicas, colocated, engine_nodes=_nodes_of_a_replica(tp, devices))
    for role in (role for role in models if role != "policy"):
        if role in layouts:
            site = Site(layouts[role], placement.size)
        else:
            site = Site(_layout_beside(recipe, models[role], layout, role))
        placement = replace(placement, others=placement.others | {role: site})
    if devices.are_processes:
        _check_processes(placement, devices)
    elif devices.per_node is not None and not devices.can_grow:
        _check_room(placement, devices, devices.per_node, separate_keys)
    return placement


def colocated(recipe: Recipe, models: Mapping[Role, Architecture]) -> list[Architecture]:
    """Those on the policy's ranks, itself too. The block `parallel` is for all of them."""
    sides = recipe.side_models
    return [model for role, model in models.items() if role not in sides or sides[role].config.placement == "colocated"]


def _fill(recipe: Recipe, devices: int) -> tuple[int, int]:
    """The policy's DP size, and the number of engine replicas."""
    parallel, rollout, per_copy = recipe.parallel, recipe.rollout, recipe.parallel.ranks_per_dp
    if rollout.placement == "separate":
        for_engines = rollout.replicas * rollout.tp if rollout.replicas else max(rollout.tp, devices // 2)
        dp = parallel.dp or max(1, (devices - for_engines) // (per_copy * parallel.dp_step)) * parallel.dp_step
        return dp, rollout.replicas or max(1, (devices - dp * per_copy) // rollout.tp)
    step = math.lcm(per_copy * parallel.dp_step, rollout.tp)
    dp = parallel.dp or max(1, devices // step) * step // per_copy
    replicas, spare = divmod(dp * per_copy, rollout.tp)
    if spare or rollout.replicas not in (None, replicas):
        raise UserError(
            f"colocated engines share the trainer's {dp * per_copy} rank(s), so rollout.tp x rollout.replicas must "
            "equal that number; change one of those two keys or parallel.dp, or set rollout.placement=separate"
        )
    return dp, replicas if recipe.generates else 0


def _nodes_of_a_replica(tp: int, devices: Devices) -> int:
    """The fewest over which it can be spread evenly."""
    largest = max(devices.per_node or [tp])
    return next((nodes for nodes in range(1, tp) if tp % nodes == 0 and tp // nodes <= largest), tp)


def _layout_beside(recipe: Recipe, model: Architecture, policy: Layout, role: Role) -> Layout:
    """The policy's layout, with even stages for a model of another depth."""
    split = recipe.parallel if model.layers == sum(policy.stage_layers) else replace(recipe.parallel, stage_layers=None)
    if side := recipe.side_models.get(role):
        try:
            check_split(split, model, whose=side.whose)
        except UserError as error:
            raise UserError(f"{error}, or set {side.key}.placement=separate") from None
    return layout_for(split, model, policy.dp)


def _check_processes(placement: Placement, devices: Devices) -> None:
    needed = placement.size
    if placement.engine_nodes == 1 and any(ranks % placement.engine_tp for ranks in devices.per_node or ()):
        raise UserError(
            f"rollout.tp={placement.engine_tp} must divide --nproc-per-node or exceed it: an engine replica may span "
            "nodes only if it needs more GPUs than one node has"
        )
    if needed != devices.count:
        raise UserError(
            f"parallel.tp x cp x pp x dp = {needed} does not match the number of processes, {devices.count}; "
            f"change the layout, or start torchrun with {needed} in all (--nproc-per-node)"
        )


def _check_room(placement: Placement, devices: Devices, per_node: tuple[int, ...], separate_keys: list[str]) -> None:
    unit = "GPU(s)" if devices.kind == "cuda" else "CPU(s)"
    if placement.size > devices.count:
        ranks = "parallel.tp x cp x pp x dp"
        own = [f"{key}.tp x replicas" if key == "rollout" else f"{key}.{ranks}" for key in separate_keys]
        keys = " + ".join([ranks, *own])
        raise UserError(
            f"{keys} needs {placement.size} {unit}, and there are {devices.count}; lower them, or try the layout "
            'on this machine\'s CPUs, with CUDA_VISIBLE_DEVICES="" and no ray.address'
        )
    if not fits(placement.blocks, devices):
        raise UserError(
            f"TP groups of {max(placement.blocks)} do not fit into nodes with {', '.join(map(str, per_node))} {unit}; "
            "change parallel.tp or rollout.tp. Each TP group must stay on one node, unless it is an engine replica "
            "that is larger than every node"
        )


def fits(blocks: Sequence[int], devices: Devices) -> bool:
    """Whether each block of ranks finds room on a single node."""
    free = list(devices.per_node or [0])
    if devices.can_grow:
        return max(blocks) <= max(free)
    for block in sorted(blocks, reverse=True):
        free[free.index(max(free))] -= block
    return min(free) >= 0
