"""Filling in `train.max_tokens_per_microbatch`: as the recipe states it, as a checkpoint had it, or from the memory."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

from rlcore.cluster.launch import Launcher
from rlcore.config.schema import Recipe
from rlcore.core.layout import Placement
from rlcore.core.roles import Role
from rlcore.formats.checkpoint import RECIPE_FILE, by_step
from rlcore.monitor.console import advise
from rlcore.planning.memory import Sizer
from rlcore.planning.microbatch_size import Capacity
from rlcore.planning.option import on_fullest_node
from rlcore.planning.workload import Workload
from rlcore.run.model_files import ModelFiles

KEY = "train.max_tokens_per_microbatch"
_GIB = 2**30


class Size(NamedTuple):
    tokens: int
    origin: str  # for the user


def capacity_of(
    recipe: Recipe, models: Mapping[Role, ModelFiles], placement: Placement, launcher: Launcher, *, trains: bool
) -> Capacity:
    """`recipe` has its dtype and its engine chosen."""
    devices, policy = launcher.devices, models["policy"]
    architectures = {role: model.architecture for role, model in models.items()}
    work = Workload.of(recipe, 1)  # only the size of its groups counts
    sizer = Sizer(architectures, policy.lora, work, getattr(torch, recipe.model.dtype).itemsize, devices.kind, trains)
    sharing = 1 if devices.kind == "cuda" else min(placement.size, max(devices.per_node or [placement.size]))
    return Capacity(sizer, recipe, placement, launcher.machine.memory_bytes / sharing)


def recorded_size(recipe: Recipe, run: Path) -> int | None:
    """That of the checkpoint from which the run in the folder `run` goes on, if there is one."""
    checkpoints = list(by_step(run).items())
    if not checkpoints and (chosen := recipe.checkpoint.start_from):
        checkpoints = list(by_step(Path(chosen)).items()) or [(0, Path(chosen))]
    for _, folder in sorted(checkpoints, reverse=True):
        with suppress(OSError, ValueError, yaml.YAMLError):  # the resume reports the damage, and takes an older one
            match yaml.safe_load((folder / RECIPE_FILE).read_bytes()):
                case {"train": {"max_tokens_per_microbatch": int(tokens)}} if tokens > 0:
                    return tokens
    return None


def choose_size(capacity: Capacity, recorded: int | None = None) -> Size:
    """A recorded size stays while it fits, so that a resumed run rounds as it would have without the stop."""
    stated, safe = capacity.recipe.train.max_tokens_per_microbatch, capacity.tokens
    if stated:
        if stated > safe and not capacity.fits(stated):
            advise(f"{KEY}={stated} may run out of memory: {_shortage(capacity, stated)}. Set it to null to get {safe}")
        return Size(stated, f"as the recipe states; the automatic size is {safe:,}")
    if recorded and (recorded <= safe or capacity.fits(recorded)):
        return Size(recorded, f"as in the checkpoint; a new run gets {safe:,}")
    if recorded:
        changed = "rounding and the load-balancing loss" if capacity.recipe.train.load_balancing_coef else "rounding"
        advise(
            f"the checkpoint's micro-batches of {recorded} tokens no longer fit: {_shortage(capacity, recorded)}. The "
            f"run uses {safe} instead, which changes only {changed}. To keep the old size, set {KEY}={recorded}"
        )
    return Size(safe, f"sized for {_memory(capacity)}")


def warn_of_long_samples(capacity: Capacity, longest: int) -> None:
    """A context with its reply is never split, so no size of the micro-batches helps."""
    is_on_gpus = capacity.sizer.device == "cuda"
    if not longest or (capacity.fits_safely(longest) if is_on_gpus else capacity.fits(longest)):
        return
    recipe, placement = capacity.recipe, capacity.placement
    remedies = [] if recipe.train.recomputation == "full" else ["set train.recompute=true"]
    if is_on_gpus:
        if not recipe.train.offload and any(not site.first_rank for site in placement.others.values()):
            remedies.append("set train.offload=true")
        remedies.append("raise parallel.cp, parallel.tp or parallel.pp")
    if not capacity.sizer.lora:
        remedies.append("set model.lora.rank")
    remedies.append("use shorter rows" if recipe.is_supervised else "lower rollout.max_new_tokens")
    advise(
        f"the longest sample may run out of memory even alone: {_shortage(capacity, longest)}. "
        f"To make room, {', or '.join(remedies)}" + "; `rlcore plan` lists the layouts that fit" * is_on_gpus
    )


def warn_of_host_memory(capacity: Capacity, launcher: Launcher) -> None:
    """A node would run out only after the first rollout, or at the first save."""
    recipe, devices, size = capacity.recipe, launcher.devices, launcher.machine.host_bytes
    need = on_fullest_node(capacity.sizer.host_bytes(recipe, capacity.placement), devices)
    if 0 < size < need and not devices.can_grow:
        users = {
            "algorithm.teacher_kl=exact": recipe.algorithm.has_exact_kl,
            "train.offload": recipe.train.offload,
            "optim.offload": recipe.optim.offload,
            "rollout.replay_routing": recipe.rollout.replay_routing,
            "checkpoint.overlap": recipe.checkpoint.enabled and recipe.checkpoint.overlap,
        }
        advise(
            f"a node may run out of host memory: it has {size / _GIB:,.1f} GiB, and up to {need / _GIB:,.1f} go to "
            f"{', '.join(key for key, is_on in users.items() if is_on)}. `rlcore plan` lists the layouts that fit"
        )


def _shortage(capacity: Capacity, tokens: int) -> str:
    peak = capacity.peak(tokens) / _GIB
    return f"{tokens:,} tokens take about {peak:.1f} GiB, which leaves too little to spare with {_memory(capacity)}"


def _memory(capacity: Capacity) -> str:
    size = f"{capacity.rank_bytes / _GIB:.1f} GiB"
    return f"{size} per GPU" if capacity.sizer.device == "cuda" else f"{size} of host memory per rank"
