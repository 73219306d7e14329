"""The memory of a placement's fullest rank, and the host memory of each rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from rlcore.config.schema import Recipe
from rlcore.core.layout import Layout, Placement
from rlcore.core.roles import Role
from rlcore.families.architecture import Architecture
from rlcore.families.lora import Lora
from rlcore.planning.activations import Activations
from rlcore.planning.cpu_activations import CpuActivations
from rlcore.planning.gpu_activations import GpuActivations
from rlcore.planning.weights import State, model_bytes, optimizer_bytes, state_bytes
from rlcore.planning.workload import Workload

_TRAINED = ("policy", "critic")
_FEWEST_SEQUENCES = 16  # with room for fewer, an engine is too slow to be worth listing


@dataclass(frozen=True)
class Memory:
    """In bytes. The parts do not add up to the peak: they take turns."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    reference: float = 0
    critic: float = 0
    reward: float = 0
    engine: float = 0
    kv_cache: float = 0
    peak: float = 0


@dataclass(frozen=True)
class Sizer:
    models: Mapping[Role, Architecture]
    lora: Lora | None
    work: Workload
    itemsize: int
    device: str = "cuda"
    _states: dict[tuple[Role, Layout], list[State]] = field(default_factory=dict, init=False)

    def fullest(self, recipe: Recipe, placement: Placement, room: float = math.inf) -> Memory:
        """The KV cache takes what a step's replies need, or else what is left of `room`."""
        by_site = {
            first: self.during_update(recipe, placement, first)
            for first in {s.first_rank for s in placement.sites.values()}
        }
        trainers = max(chain(*by_site.values()), key=lambda each: each.peak)
        if not placement.replicas:
            return trainers
        offloads, policy = recipe.train.offload, self.models["policy"]
        stays = [each.peak - each.activations for each in by_site[0]] if placement.colocated and not offloads else [0]
        engine = model_bytes(policy, self.itemsize) / placement.engine_tp
        kv_cache = self._kv_cache(recipe, placement, room - max(stays) - engine)
        # A sync needs the policy's weights beside the engine's, a bucket, and for vLLM the largest tensor.
        in_transit = recipe.rollout.sync_bucket_mib * 2**20 + self.itemsize * policy.vocab * policy.hidden
        sent = max(each.weights for each in self.state_of("policy", placement.layout)) * placement.colocated * offloads
        peak = max(stays) + engine + max(kv_cache + in_transit * (not placement.colocated), sent + in_transit)
        return replace(trainers, engine=engine, kv_cache=kv_cache, peak=max(trainers.peak, peak))

    def host_bytes(self, recipe: Recipe, placement: Placement) -> list[float]:
        """For each rank, the host memory that offload and a background checkpoint take."""
        by_rank = [0.0] * placement.size
        for role, site in placement.sites.items():
            stage_size = site.layout.world_size // site.layout.pp
            for stage, state in enumerate(self.state_of(role, site.layout)):
                size = self._offloaded(recipe, placement, role, state) + self._saved(recipe, role, state, site.layout)
                for rank in site.ranks[stage * stage_size : (stage + 1) * stage_size]:
                    by_rank[rank] += size
        return by_rank

    def _offloaded(self, recipe: Recipe, placement: Placement, role: Role, state: State) -> float:
        """A model leaves the device for an engine or for another model. Its gradients are dropped, not copied."""
        roles = [each for each, site in placement.sites.items() if site.first_rank == placement.sites[role].first_rank]
        if self.lora and "reference" in roles:  # the policy stands in for it
            roles.remove("reference")
        takes_turns = len(roles) > 1 or (role == "policy" and placement.colocated and placement.replicas)
        if not (recipe.train.offload and takes_turns and role in roles):
            return 0
        return state.weights + state.optimizer * (role in _TRAINED)

    def _saved(self, recipe: Recipe, role: Role, state: State, layout: Layout) -> float:
        """A rank copies its share of the optimizer's state, and the weights that this share updates."""
        if not (recipe.checkpoint.enabled and recipe.checkpoint.overlap):
            return 0
        if role in _TRAINED:
            return state.optimizer * (1 + self.itemsize / optimizer_bytes(self.itemsize))
        # A warm-up makes a reference that no folder holds.
        return state.weights / layout.dp * (role == "reference" and recipe.sft.steps > 0 and not self.lora)

    def state_of(self, role: Role, layout: Layout) -> list[State]:
        if (role, layout) not in self._states:
            lora = self.lora if role == "policy" else None
            self._states[role, layout] = state_bytes(self.models[role], lora, layout, self.itemsize)
        return self._states[role, layout]

    def during_update(self, recipe: Recipe, placement: Placement, first_rank: int = 0) -> list[Memory]:
        """For each pipeline rank of the models that begin at `first_rank`."""
        layouts = {role: site.layout for role, site in placement.sites.items() if site.first_rank == first_rank}
        budget, passes = recipe.train.max_tokens_per_microbatch, dict[Role, Activations]()
        kind = GpuActivations if self.device == "cuda" else CpuActivations
        for role in (role for role in layouts if role in _TRAINED):
            batches, is_adapted = self.work.microbatches(layouts[role], budget), role == "policy" and bool(self.lora)
            passes[role] = kind(
                self.models[role], layouts[role], self.work, batches, self.itemsize, recipe.train.recompute, is_adapted
            )
        states = {role: self.state_of(role, layout) for role, layout in layouts.items()}
        return [
            self._on_stage(recipe, dict(zip(states, own, strict=True)), passes, stage)
            for stage, own in enumerate(zip(*states.values(), strict=True))
        ]

    def _on_stage(
        self, recipe: Recipe, states: Mapping[Role, State], trained: Mapping[Role, Activations], stage: int
    ) -> Memory:
        resident = {role: sum(state) if role in trained else state.weights for role, state in states.items()}
        if self.lora:  # the policy stands in for it
            resident.pop("reference", None)
        passes = {role: own.on_stage(stage) for role, own in trained.items()}
        policy = states.get("policy", State(0, 0, 0))
        activations = max(passes.values(), default=0)
        in_turn = max(resident[role] + passes.get(role, 0) for role in resident)
        peak = in_turn if recipe.train.offload else sum(resident.values()) + activations
        others = resident.get("reference", 0), resident.get("critic", 0), resident.get("reward", 0)
        return Memory(*policy, activations, *others, peak=peak)

    def _kv_cache(self, recipe: Recipe, placement: Placement, left: float) -> float:
        model, rollout, work = self.models["policy"], recipe.rollout, self.work
        per_token = model.kv_bytes(self.itemsize, placement.engine_tp)
        running = work.prompts * work.group_size * (1 + rollout.max_staleness)
        sequences = min(rollout.max_batch_size, math.ceil(running / placement.replicas))
        wanted = per_token * work.cached_tokens(sequences)
        if rollout.kv_cache_gib or left == math.inf:
            return (rollout.kv_cache_gib or 0) * 2**30 or wanted
        return max(per_token * work.cached_tokens(_FEWEST_SEQUENCES), min(wanted, left))
