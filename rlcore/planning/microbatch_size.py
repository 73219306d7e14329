"""The most tokens of a micro-batch that a job's devices have the memory for.

The answer depends only on the recipe, the models and the devices' total memory. So it is the same at every start,
whatever else happens to run on a device.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from rlcore.config.schema import Recipe
from rlcore.core.layout import Placement
from rlcore.engines.vllm.settings import gpu_share
from rlcore.planning.hardware import GIB, usable_bytes
from rlcore.planning.memory import Sizer
from rlcore.planning.workload import Microbatches, Pack

SIZES = range(1024, 2**18 + 1, 256)  # tokens of a CP rank; smaller micro-batches are slow, and save next to nothing
_MOST_UNFUSED = 4096  # the planner counts the fused kernels' memory, and the plain forms take more

# The planner's activations can be 10% too low, and packs of ever new lengths fragment the allocator's blocks.
_MARGIN = 1.25
_LEAST_MARGIN = 1.1  # for a size that is already in use
_UNEVEN_EXPERTS = 1.5  # the planner takes experts to be evenly loaded, and a rank with popular ones gets more tokens

# What a GPU holds outside the planner's count, in GiB.
_CUDA_CONTEXT = 1.0
_SLEEPING_ENGINE = 1.5  # its CUDA graphs and workspaces stay
_NCCL_GROUP = 0.75  # for each kind of parallelism
_SPARE_SHARE = 0.04  # of the GPU

_SHARE_OF_A_HOST = 0.6  # the rest is for the processes themselves, the controller, the batch, and a laptop's user


class Need(NamedTuple):
    """One rank's planned bytes at one moment."""

    peak: float
    activations: float  # the part of the peak that is only an estimate

    def with_margin(self, margin: float) -> float:
        return self.peak + (margin - 1) * self.activations


@dataclass(frozen=True)
class Capacity:
    """Judges sizes of a micro-batch by the worst pack of that size, for every model on every rank."""

    sizer: Sizer
    recipe: Recipe
    placement: Placement
    rank_bytes: float  # the memory of the smallest GPU; on CPUs, a host's memory divided by its ranks

    @cached_property
    def tokens(self) -> int:
        """The largest size that fits safely, or the least of `SIZES` if none does."""
        cp = self.placement.layout.cp
        if not self.fits_safely(cp * SIZES[0]):
            return cp * SIZES[0]
        largest = SIZES[bisect_left(SIZES, True, lo=1, key=lambda size: not self.fits_safely(cp * size)) - 1]
        return cp * (largest if self.recipe.model.fuse else min(largest, _MOST_UNFUSED))

    def fits_safely(self, tokens: int) -> bool:
        if not self._is_on_gpus:
            return all(need.peak <= _SHARE_OF_A_HOST * self.rank_bytes for need in self._needs(tokens))
        margin, usable = _MARGIN * self._unevenness, usable_bytes(self.rank_bytes)
        return all(need.peak <= usable and need.with_margin(margin) <= self._room for need in self._needs(tokens))

    def fits(self, tokens: int) -> bool:
        """With little to spare. That is no reason to choose a size, but enough to keep one."""
        margin = _LEAST_MARGIN * self._unevenness
        return all(need.with_margin(margin) <= self._room for need in self._needs(tokens))

    def peak(self, tokens: int) -> float:
        """The planned bytes of the fullest rank, without a margin."""
        return max(need.peak for need in self._needs(tokens))

    @property
    def _is_on_gpus(self) -> bool:
        return self.sizer.device == "cuda"

    @cached_property
    def _unevenness(self) -> float:
        return _UNEVEN_EXPERTS if any(site.layout.ep > 1 for site in self.placement.sites.values()) else 1

    @cached_property
    def _room(self) -> float:
        """The bytes that are left for the models' tensors."""
        if not self._is_on_gpus:
            return self.rank_bytes
        layouts = [site.layout for site in self.placement.sites.values()]
        groups = max(sum(degree > 1 for degree in (each.tp, each.cp, each.pp, each.dp, each.ep)) for each in layouts)
        outside = _CUDA_CONTEXT + groups * _NCCL_GROUP + _SLEEPING_ENGINE * bool(self._engine_bytes)
        return (1 - _SPARE_SHARE) * self.rank_bytes - outside * GIB

    @cached_property
    def _engine_bytes(self) -> float:
        """Of an engine that is awake on the policy's ranks."""
        rollout, placement = self.recipe.rollout, self.placement
        if not (placement.colocated and placement.replicas):
            return 0
        if self._is_on_gpus and rollout.engine != "builtin" and not rollout.kv_cache_gib:
            return float(rollout.vllm.get("gpu_memory_utilization", gpu_share(self.recipe))) * self.rank_bytes
        weights = self.sizer.engine_weights(placement.engine_tp)
        return weights + (rollout.kv_cache_gib or 0) * GIB

    def _needs(self, tokens: int) -> Iterator[Need]:
        sizer, placement, recipe = self.sizer, self.placement, self.recipe
        if not self._is_on_gpus:  # what a CPU offloads stays in the same memory
            recipe = replace(recipe, train=replace(recipe.train, offload=False))
        never_sleeps = not self._is_on_gpus and recipe.rollout.engine == "vllm"
        reward = placement.sites.get("reward")
        for pack in self._worst_packs(tokens):
            for first_rank in {site.first_rank for site in placement.sites.values()}:
                engine = 0 if first_rank else self._engine_bytes
                for stage, memory in enumerate(sizer.during_update(recipe, placement, first_rank, pack)):
                    yield Need(memory.peak + engine * never_sleeps, memory.activations)
                    if engine and reward and not reward.first_rank:  # it scores while the engine is awake
                        resident = memory.reward if recipe.train.offload else memory.peak - memory.activations
                        scoring = sizer.pass_memory(recipe, "reward", reward.layout, pack).on_stage(stage)
                        yield Need(resident + engine + scoring, scoring)

    def _worst_packs(self, tokens: int) -> Iterator[Pack]:
        """Memory is linear in the lengths, so it is highest for one of the extreme ways to fill a pack."""
        work, size = self.sizer.work, self.sizer.work.group_size
        # Each is (groups, samples, prompt, reply).
        shapes = [(1, 1, 1, tokens)]  # every token is scored
        if size > 1:
            shapes.append((1, size, 1, -(-tokens // size)))  # so too, and the samples share a prompt
            shapes.append((1, size, tokens, 1))  # every sample attends to the whole pack
        fills_any_pipeline = 2 * self.placement.size
        for groups, samples, prompt, reply in shapes:
            yield Pack(replace(work, prompt=prompt, reply=reply), Microbatches(fills_any_pipeline, groups, samples))
