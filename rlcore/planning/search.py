"""Every valid layout of a recipe on some GPUs, each with the cheapest savings of memory that make it fit."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise, product

from rlcore.cluster.placement import Devices, place
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import ParallelConfig
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.engines.choice import vllm_tp_sizes
from rlcore.families.layouts import check_split
from rlcore.planning.memory import Memory, Sizer, model_bytes
from rlcore.planning.microbatch_size import SIZES, Capacity, usable_bytes


@dataclass(frozen=True)
class Option:
    recipe: Recipe  # with the size of its micro-batches
    placement: Placement
    memory: Memory
    bubble: float  # the share of an update in which a pipeline stage idles
    time: float  # of an update, only to compare options by
    fits: bool
    is_tight: bool  # the longest sample leaves less to spare than a run asks for
    host_memory: float = 0  # bytes, on the fullest node

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        return (
            not self.fits,
            self.fits and self.is_tight,
            self.time if self.fits else self.memory.peak,
            -self.memory.engine if self.fits else self.memory.engine,
        )


def options(recipe: Recipe, sizer: Sizer, devices: Devices, gpu_bytes: float) -> list[Option]:
    """The best first."""
    found = []
    for parallel in _splits(sizer, devices):
        variants = list(_variants(replace(recipe, parallel=parallel), sizer, devices, gpu_bytes))
        if variants:
            best = min(variants, key=lambda option: option.rank)
            found.append(
                replace(best, host_memory=_on_fullest_node(sizer.host_bytes(best.recipe, best.placement), devices))
            )
    return sorted(found, key=lambda option: option.rank)


def any_fits(recipe: Recipe, sizer: Sizer, devices: Devices, gpu_bytes: float) -> bool:
    if smallest_engine(recipe, sizer, devices) > usable_bytes(gpu_bytes):  # no layout of the trainer would help
        return False
    splits = sorted(_splits(sizer, devices), key=lambda each: -each.pp * max(each.tp, each.ep))  # the likeliest first
    variants = (_variants(replace(recipe, parallel=parallel), sizer, devices, gpu_bytes) for parallel in splits)
    return any(option.fits for option in chain.from_iterable(variants))


def smallest_engine(recipe: Recipe, sizer: Sizer, devices: Devices) -> float:
    """The bytes of the engine's weights on one device, at the highest TP."""
    if not recipe.generates:
        return 0
    return model_bytes(sizer.models["policy"], sizer.itemsize) / max(_engine_sizes(recipe, sizer, devices))


def _engine_sizes(recipe: Recipe, sizer: Sizer, devices: Devices) -> list[int]:
    if not recipe.generates or recipe.rollout.engine == "builtin":
        return [1]
    node, sizes = max(devices.per_node or [1]), vllm_tp_sizes(sizer.models["policy"], recipe.rollout.ep > 1)
    return [tp for tp in sizes if node % tp == 0 or (tp % node == 0 and tp <= devices.count)]


def _on_fullest_node(by_rank: list[float], devices: Devices) -> float:
    """The ranks fill the nodes in order."""
    ends = accumulate(devices.per_node or [len(by_rank)], initial=0)
    return max(sum(by_rank[start:stop]) for start, stop in pairwise(ends))


def _splits(sizer: Sizer, devices: Devices) -> Iterator[ParallelConfig]:
    model, node = sizer.models["policy"], max(devices.per_node or [1])
    stages = [pp for pp in _divisors(devices.count) if pp <= model.layers]
    experts = math.gcd(*(size.size for size in model.split_sizes() if size.degree == "ep")) or 1
    for tp, pp, vpp, ep in product(_divisors(node), stages, (1, 2), _divisors(experts)):
        parallel = ParallelConfig(tp=tp, pp=pp, vpp=vpp, ep=ep, sequence_parallel=tp > 1)
        if (pp > 1 or vpp == 1) and pp * math.lcm(tp, ep) <= devices.count:
            with suppress(UserError):
                check_split(parallel, model)
                yield parallel


def _variants(recipe: Recipe, sizer: Sizer, devices: Devices, gpu_bytes: float) -> Iterator[Option]:
    """The layout with each engine TP and each way to save memory, up to the smallest engine TP that fits."""
    room = usable_bytes(gpu_bytes)
    for engine_tp in _engine_sizes(recipe, sizer, devices):
        rollout = replace(recipe.rollout, tp=engine_tp, ep=engine_tp if recipe.rollout.ep > 1 else 1)
        own, has_fitted = replace(recipe, rollout=rollout), False
        try:
            placement = place(own, sizer.models, devices)
        except UserError:
            continue
        if placement.size < devices.count:
            continue
        for saving in _savings(own, placement, sizer):
            capacity = Capacity(sizer, saving, placement, gpu_bytes)
            is_tight = not capacity.fits_safely(sizer.work.length(1 + sizer.work.in_pairs))
            for tokens in _budgets(capacity):
                sized = replace(saving, train=replace(saving.train, max_tokens_per_microbatch=tokens))
                memory, speed = sizer.fullest(sized, placement, room), _bubble_and_time(sized, placement, sizer)
                yield Option(sized, placement, memory, *speed, memory.peak <= room, is_tight)
                has_fitted |= memory.peak <= room
        if has_fitted:
            return


def _savings(recipe: Recipe, placement: Placement, sizer: Sizer) -> Iterator[Recipe]:
    """The recipe with each combination of offload and recompute."""
    beside = [
        role
        for role, site in placement.others.items()
        if not site.first_rank and not (sizer.lora and role == "reference")
    ]
    can_offload = bool(beside or (placement.colocated and placement.replicas))
    for offload, recompute in product({False, can_offload}, (False, True)):
        yield replace(recipe, train=replace(recipe.train, offload=offload, recompute=recompute))


def _budgets(capacity: Capacity) -> list[int]:
    """The size that a run would choose; or the recipe's own, with a half and a quarter of it."""
    if not (stated := capacity.recipe.train.max_tokens_per_microbatch):
        return [capacity.tokens]
    least = max(SIZES[0], capacity.sizer.work.length(1))
    return [stated, *(stated // part for part in (2, 4) if stated // part >= least)]


def _bubble_and_time(recipe: Recipe, placement: Placement, sizer: Sizer) -> tuple[float, float]:
    """The time counts the slowest stage's work. Its surcharges are rules of thumb, not measurements."""
    layout, train = placement.layout, recipe.train
    batches = sizer.pack(recipe, layout).batches
    idle = (layout.pp - 1) / layout.vpp
    tokens = batches.groups * sizer.work.length(batches.samples)
    model = sizer.models["policy"]
    layers: list[float] = [sum(layout.stage_layers[stage :: layout.pp]) for stage in range(layout.pp)]
    layers[-1] += model.layers * model.forward_flops(0, 0, 1) / model.forward_flops(1, 0, 0)  # the head
    rows: float = tokens
    if model.expert_layers:
        mixture = model.decoder_layers[model.expert_layers[0]].feed_forward
        rows = tokens / layout.tp * layout.ep * mixture.experts_per_token / mixture.experts
    surcharges = (
        1 + 0.1 * math.log2(layout.tp),
        1 + 0.05 * math.log2(layout.ep),
        1 + 0.03 * (layout.vpp - 1) + 0.01 * math.log2(layout.pp),
        1 + train.recompute / 3,
        1 + 0.1 * train.offload,
        1 + 256 / rows,  # a matrix product of few rows is slow
    )
    time = (batches.count + idle) * tokens * max(layers) / layout.tp * math.prod(surcharges)
    return idle / (batches.count + idle), time


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
