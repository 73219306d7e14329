"""`rlcore plan`: the layouts that fit some GPUs. It reads only the models' configs."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, replace

from rlcore.algorithms.checks import checked_algorithm
from rlcore.cluster.placement import Devices, place
from rlcore.config.keys import as_typed, value_of
from rlcore.config.schema import Recipe
from rlcore.config.schema.experience import RolloutConfig
from rlcore.config.schema.models import ParallelConfig
from rlcore.core.errors import UserError
from rlcore.families.lora import lora_for
from rlcore.families.slice_map import SliceMap
from rlcore.monitor.console import print_rows, say
from rlcore.planning.memory import Sizer, model_bytes
from rlcore.planning.microbatch_size import Capacity, usable_bytes
from rlcore.planning.search import Option, any_fits, options, smallest_engine
from rlcore.planning.workload import Workload
from rlcore.run.model_files import read_architectures
from rlcore.run.resolve import check_for_a_cluster, with_absolute_paths
from rlcore.weights.sharding_manager import plan_sync

USUAL_PROMPT_TOKENS = 512
_GIB = 2**30
# What the search chooses, in the order of its recommendation. That always states the first three.
_CHOSEN = (
    *("parallel.tp", "parallel.pp", "parallel.dp", "parallel.vpp", "parallel.ep", "parallel.expert_tp"),
    *(
        "parallel.sequence_parallel",
        "parallel.stage_layers",
        "rollout.tp",
        "rollout.ep",
        "rollout.replicas",
        "rollout.kv_cache_gib",
    ),
    *("train.recompute", "train.offload", "train.max_tokens_per_microbatch"),
)


@dataclass(frozen=True)
class Hardware:
    count: int
    memory_gib: float
    per_node: int = 8

    @property
    def devices(self) -> Devices:
        nodes, rest = divmod(self.count, self.per_node)
        return Devices("cuda", (self.per_node,) * nodes + ((rest,) if rest else ()))

    @property
    def room(self) -> float:
        return usable_bytes(self.memory_gib * _GIB)


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    sizer: Sizer

    @classmethod
    def of(cls, recipe: Recipe, prompt_tokens: int | None = None, reply_tokens: int | None = None) -> "Planner":
        if not recipe.trains:
            raise UserError("plan sizes a run that trains; drop run.mode=explore")
        recipe = with_absolute_paths(recipe)
        models = read_architectures(recipe, checked_algorithm(recipe).roles)
        unsplit = replace(recipe, parallel=ParallelConfig(), rollout=replace(recipe.rollout, tp=1, ep=1))
        check_for_a_cluster(unsplit, models["policy"])
        limits = [own.max_prompt_tokens for own in recipe.data.sets.values() or [recipe.data]]
        prompt_tokens = prompt_tokens or max(limit or USUAL_PROMPT_TOKENS for limit in limits)
        work = Workload.of(recipe, prompt_tokens, models["policy"].context)
        work = replace(work, reply=reply_tokens or work.reply)
        itemsize = 4 if recipe.model.dtype == "float32" else 2
        return cls(recipe, Sizer(models, lora_for(recipe.model.lora, models["policy"]), work, itemsize))

    def capacity(self, devices: Devices, memory_gib: float) -> Capacity:
        """At the recipe's own layout. Its `tokens` is the size of a micro-batch that a run on such GPUs chooses."""
        return Capacity(self.sizer, self.recipe, place(self.recipe, self.sizer.models, devices), memory_gib * _GIB)

    def sized(self, devices: Devices, memory_gib: float) -> "Planner":
        """With that size in its recipe, unless the recipe states one."""
        tokens = self.recipe.train.max_tokens_per_microbatch or self.capacity(devices, memory_gib).tokens
        return replace(self, recipe=self.recipe.with_values({"train.max_tokens_per_microbatch": tokens}))

    def options(self, hardware: Hardware) -> list[Option]:
        """Every valid layout, the best first."""
        return options(self._without_layout(), self.sizer, hardware.devices, hardware.memory_gib * _GIB)

    def fits(self, hardware: Hardware) -> bool:
        return any_fits(self._without_layout(), self.sizer, hardware.devices, hardware.memory_gib * _GIB)

    def _without_layout(self) -> Recipe:
        """Of the recipe's own layout, only its separate replicas are kept."""
        rollout = self.recipe.rollout if self.recipe.generates else RolloutConfig()
        replicas = rollout.replicas if rollout.placement == "separate" else None
        return replace(self.recipe, rollout=replace(rollout, replicas=replicas, kv_cache_gib=None))

    def overrides(self, option: Option) -> list[str]:
        chosen, exact = option.recipe, option.memory.kv_cache / _GIB
        cache = math.floor(10 * exact) / 10 if exact > 1 else math.ceil(100 * exact) / 100
        rollout = replace(chosen.rollout, kv_cache_gib=cache) if self.recipe.generates else self.recipe.rollout
        parallel = replace(chosen.parallel, dp=option.placement.layout.dp)
        chosen = replace(chosen, parallel=parallel, rollout=rollout)
        if not self.recipe.train.max_tokens_per_microbatch:  # the run sizes them, for the GPUs that it really gets
            chosen = chosen.with_values({"train.max_tokens_per_microbatch": None})
        changed = [key for key in _CHOSEN if value_of(chosen, key) != value_of(self.recipe, key) or key in _CHOSEN[:3]]
        return [f"{key}={as_typed(value_of(chosen, key))}" for key in changed]


def plan(recipe: Recipe, hardware: Hardware, prompt_tokens: int | None, reply_tokens: int | None, shown: int) -> None:
    planner = Planner.of(recipe, prompt_tokens, reply_tokens)
    found, work, policy = planner.options(hardware), planner.sizer.work, planner.sizer.models["policy"]
    dtype = "float32" if planner.sizer.itemsize == 4 else "bfloat16"
    say(f"model    {recipe.model.path}: {model_bytes(policy, 1) / 1e9:.3g} billion parameters in {dtype}")
    say(f"devices  {hardware.count} x {hardware.memory_gib:g} GiB, of which {hardware.room / _GIB:.1f} count as usable")
    say(f"batch    {work.prompts} prompts of {work.prompt} tokens x {work.group_size} replies of {work.reply}")
    if not found:
        raise UserError(no_layout(hardware))
    rows = table_of(found[:shown], planner.sizer)
    print_rows(list(rows[0]), [list(row.values()) for row in rows])
    host = "; host is per node" if any(row["host"] for row in rows) else ""
    say(f"GiB on the fullest rank{host}. {sum(each.fits for each in found)} of {len(found)} valid layouts fit.")
    if not (best := found[0]).fits:
        raise UserError(shortage(planner, hardware, best))
    say(_microbatch_line(best, planner))
    if best.host_memory:
        say(_host_line(best))
    if best.placement.replicas:
        say(_sync_line(best, planner.sizer))
    say(f"\nRecommended:\n  {' '.join(planner.overrides(best))}")


def table_of(found: list[Option], sizer: Sizer) -> list[dict[str, str]]:
    """A row for each layout, by the columns' titles. A cell that does not apply is empty."""
    rows, whole = [], model_bytes(sizer.models["policy"], sizer.itemsize)
    for option in found:
        layout, train, placement = option.placement.layout, option.recipe.train, option.placement
        row = {"TP": str(layout.tp), "PP": str(layout.pp), "DP": str(layout.dp)}
        row["VPP"] = str(layout.vpp) if layout.vpp > 1 else ""
        row["EP"] = str(layout.ep) if layout.ep > 1 else ""
        row["engine TP"] = str(placement.engine_tp) if placement.replicas else ""
        row["with"] = ", ".join(name for name in ("recompute", "offload") if getattr(train, name))
        row["tokens"] = str(train.max_tokens_per_microbatch)
        for name, size in asdict(option.memory).items():
            row[name.replace("kv_", "KV ")] = f"{size / _GIB:.1f}" if size else ""
        row["bubble"] = f"{option.bubble:.0%}"
        moved = whole * max(0, len(placement.engine_ranks) - placement.colocated)
        row["sync"] = f"{moved / _GIB:,.0f}" if placement.replicas else ""
        row["host"] = f"{option.host_memory / _GIB:,.1f}" if option.host_memory else ""
        row["fits"] = "yes" if option.fits else "no"
        rows.append(row)
    return rows


def _microbatch_line(option: Option, planner: Planner) -> str:
    batches, work = planner.sizer.pack(option.recipe, option.placement.layout).batches, planner.sizer.work
    line = (
        f"With the first, a DP rank runs a mini-batch as {batches.count:,} micro-batch(es) of up to "
        f"{batches.groups * work.length(batches.samples):,} tokens, and {batches.samples} sample(s) share a prompt."
    )
    return line + " The longest sample leaves little memory to spare." * option.is_tight


def _host_line(option: Option) -> str:
    recipe, size = option.recipe, option.host_memory / _GIB
    uses = ["offload"] if recipe.train.offload else []
    if recipe.checkpoint.enabled and recipe.checkpoint.overlap:
        uses.append("a background checkpoint's copy")
    return f"The first needs {size:,.1f} GiB of host memory on its fullest node, for {' and '.join(uses)}."


def _sync_line(option: Option, sizer: Sizer) -> str:
    bucket = int(option.recipe.rollout.sync_bucket_mib * 2**20) // sizer.itemsize
    sent = Counter[int]()
    for transfers in plan_sync(SliceMap.of(sizer.models["policy"]), option.placement.layout, bucket):
        for transfer in transfers:
            sent[transfer.sender] += transfer.piece.numel * sizer.itemsize
    busiest, whole = max(sent.values()) / _GIB, sent.total() / _GIB
    return (
        f"In a sync of the first, the busiest rank sends {busiest:.3g} GiB, and each engine rank takes in {whole:.3g}."
    )


def no_layout(hardware: Hardware) -> str:
    return (
        f"no layout of this model and its placements takes exactly {hardware.count} device(s); "
        "a separate engine, critic or reward model needs devices of its own"
    )


def shortage(planner: Planner, hardware: Hardware, best: Option) -> str:
    """The message for a model that does not fit, with the changes that would make it fit."""
    recipe, sizer, missing = planner.recipe, planner.sizer, (best.memory.peak - hardware.room) / _GIB

    remedies = [f"devices of {math.ceil((best.memory.peak / _GIB + 1) / 0.9)} GiB"]
    if not best.memory.weights:  # the fullest rank is none of the policy's
        key = "critic" if best.memory.critic else "reward.model"
        remedies.insert(0, f"a higher {key}.parallel.tp or pp, which plan leaves as it is")
    more = (replace(hardware, count=hardware.count * 2**power) for power in range(1, 8))
    if enough := next((each for each in more if planner.fits(each)), None):
        remedies.append(f"{enough.count} devices")
    changes = {
        "model.lora.rank=16": replace(
            sizer, lora=lora_for(replace(recipe.model.lora, rank=16), sizer.models["policy"])
        ),
        "model.dtype=bfloat16": replace(sizer, itemsize=2),
        f"replies of {sizer.work.reply // 4} tokens": replace(
            sizer, work=replace(sizer.work, reply=sizer.work.reply // 4 or 1)
        ),
    }
    remedies += [name for name, other in changes.items() if Planner(recipe, other).fits(hardware)]
    cause = f"no layout fits: the smallest lacks {missing:.1f} GiB per device"
    if (engine := smallest_engine(recipe, sizer, hardware.devices)) > hardware.room:
        cause += f". At the highest rollout.tp, an engine's weights alone take {engine / _GIB:.0f} GiB per device"
    return f"{cause}. It would fit with {'; or '.join(remedies)}"
