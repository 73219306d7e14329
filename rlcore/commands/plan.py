"""`rlcore plan`: the layouts that fit some GPUs, by the estimated time of a step. It reads only the models' configs."""

import math
from dataclasses import dataclass, replace
from itertools import islice

from rlcore.algorithms.checks import checked_algorithm
from rlcore.cluster.placement import Devices, place
from rlcore.config.keys import as_typed, value_of
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import ParallelConfig
from rlcore.core.errors import UserError
from rlcore.families.lora import lora_for
from rlcore.planning.context_fit import workload_within
from rlcore.planning.hardware import GIB, Hardware
from rlcore.planning.lengths import USUAL_MEAN, ReplyLengths
from rlcore.planning.memory import Sizer
from rlcore.planning.microbatch_size import Capacity
from rlcore.planning.option import Fit, Option, as_it_would_run
from rlcore.planning.search import Search
from rlcore.planning.step_time import Timer
from rlcore.run.model_files import read_architectures
from rlcore.run.resolve import check_for_a_cluster, with_absolute_paths

# What the search chooses, in the order of its recommendation. That always states the first three.
_CHOSEN = (
    *("parallel.tp", "parallel.pp", "parallel.dp", "parallel.cp", "parallel.vpp", "parallel.ep", "parallel.expert_tp"),
    *("parallel.sequence_parallel", "parallel.stage_layers", "parallel.shard_parameters"),
    *("rollout.tp", "rollout.ep", "rollout.replicas", "rollout.kv_cache_gib", "rollout.max_batch_size"),
    *("train.recompute", "train.offload", "optim.offload", "critic.optim.offload", "train.max_tokens_per_microbatch"),
)


@dataclass(frozen=True)
class Plan:
    own: Option | None  # the recipe as it stands
    obstacle: str  # why that cannot run on these GPUs at all
    found: list[Option]  # the best first

    @property
    def best(self) -> Option:
        """The recipe's own, unless another is better."""
        return min(filter(None, [self.own, *self.found]), key=lambda option: option.rank)


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    sizer: Sizer
    mean_reply: float | None = None  # tokens
    note: str = ""  # on lengths that the model's context has lowered

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        prompt_tokens: int | None = None,
        reply_tokens: int | None = None,
        mean_reply_tokens: float | None = None,
    ) -> "Planner":
        if not recipe.trains:
            raise UserError("plan sizes a run that trains; drop run.mode=explore")
        recipe = with_absolute_paths(recipe)
        models = read_architectures(recipe, checked_algorithm(recipe).roles)
        unsplit = replace(recipe, parallel=ParallelConfig(), rollout=replace(recipe.rollout, tp=1, ep=1))
        check_for_a_cluster(unsplit, models)
        work, note = workload_within(recipe, models["policy"].context, prompt_tokens, reply_tokens)
        if mean_reply_tokens and mean_reply_tokens > work.reply:
            raise UserError(
                f"--mean-reply-tokens={mean_reply_tokens} exceeds the longest reply, of {work.reply} tokens"
            )
        itemsize = 4 if recipe.model.dtype == "float32" else 2
        sizer = Sizer(models, lora_for(recipe.model.lora, models["policy"]), work, itemsize)
        return cls(recipe, sizer, mean_reply_tokens, note)

    @property
    def lengths(self) -> ReplyLengths:
        limit = self.sizer.work.reply
        usual = limit if self.recipe.rollout.ignore_eos else USUAL_MEAN * limit
        return ReplyLengths(limit, min(limit, self.mean_reply or usual))

    def timer(self, hardware: Hardware) -> Timer:
        return Timer(self.sizer, hardware, self.lengths)

    def capacity(self, devices: Devices, memory_gib: float) -> Capacity:
        """At the recipe's own layout. Its `tokens` is the size of a micro-batch that a run on such GPUs chooses."""
        return Capacity(self.sizer, self.recipe, place(self.recipe, self.sizer.models, devices), memory_gib * GIB)

    def sized(self, devices: Devices, memory_gib: float) -> "Planner":
        """With that size in its recipe, unless the recipe states one."""
        tokens = self.recipe.train.max_tokens_per_microbatch or self.capacity(devices, memory_gib).tokens
        return replace(self, recipe=self.recipe.with_values({"train.max_tokens_per_microbatch": tokens}))

    def own_option(self, hardware: Hardware) -> Option:
        """The recipe as it stands, whether it fits or not."""
        check_for_a_cluster(self.recipe, self.sizer.models)
        return as_it_would_run(self.recipe, self.timer(hardware))

    def plan(self, hardware: Hardware, shown: int) -> Plan:
        """With the `shown` best layouts."""
        found = sorted(islice(self._search(hardware).options(), shown), key=lambda option: option.rank)
        try:
            return Plan(self.own_option(hardware), "", found)
        except UserError as error:
            if found:
                return Plan(None, str(error), found)
        raise UserError(
            f"no layout of this model and its placements takes exactly {hardware.count} device(s); "
            "a separate engine, critic, teacher or reward model needs devices of its own"
        )

    def overrides(self, option: Option) -> list[str]:
        chosen, exact = option.recipe, option.memory.kv_cache / GIB
        cache = math.floor(10 * exact) / 10 if exact > 1 else math.ceil(100 * exact) / 100
        rollout = replace(chosen.rollout, kv_cache_gib=cache) if self.recipe.generates else self.recipe.rollout
        chosen = replace(chosen, rollout=rollout)
        if not self.recipe.train.max_tokens_per_microbatch:  # the run sizes them, for the GPUs that it really gets
            chosen = chosen.with_values({"train.max_tokens_per_microbatch": None})
        changed = [key for key in _CHOSEN if value_of(chosen, key) != value_of(self.recipe, key) or key in _CHOSEN[:3]]
        return [f"{key}={as_typed(value_of(chosen, key))}" for key in changed]

    def shortage(self, hardware: Hardware, best: Option) -> str:
        """The message for a model that does not fit, with the changes that would make it fit."""
        if best.fit == Fit.HOST_TOO_SMALL:
            return (
                f"no layout fits: those that fit the GPUs need {best.host_memory / GIB:,.0f} GiB of a node's memory, "
                "which is more than --host-memory allows"
            )
        recipe, sizer, missing = self.recipe, self.sizer, (best.memory.peak - hardware.room) / GIB
        remedies = [f"devices of {math.ceil((best.memory.peak / GIB + 1) / 0.9)} GiB"]
        if not best.memory.weights:  # the fullest rank is none of the policy's
            key = recipe.side_models[sizer.fullest_role(best.recipe, best.placement)].key
            remedies.insert(0, f"a higher {key}.parallel.tp or pp, which plan does not search")
        else:
            more = (replace(hardware, count=hardware.count * 2**power) for power in range(1, 8))
            if enough := next((each for each in more if self._search(each).any_fits()), None):
                remedies.append(f"{enough.count} devices")
        shorter, adapter = sizer.work.reply // 4 or 1, replace(recipe.model.lora, rank=16)
        changes = {
            "model.lora.rank=16": replace(sizer, lora=lora_for(adapter, sizer.models["policy"])),
            "model.dtype=bfloat16": replace(sizer, itemsize=2),
            f"replies of {shorter} tokens": replace(sizer, work=replace(sizer.work, reply=shorter)),
        }
        remedies += [name for name, other in changes.items() if Planner(recipe, other)._search(hardware).any_fits()]
        cause = f"no layout fits: the smallest lacks {missing:.1f} GiB per device"
        if (engine := self._search(hardware).smallest_engine) > hardware.room:
            cause += f". An engine's weights alone take {engine / GIB:.0f} GiB on each device of its largest replica"
        return f"{cause}. It would fit with {'; or '.join(remedies)}"

    def _search(self, hardware: Hardware) -> Search:
        return Search(self.recipe, self.timer(hardware))
