"""A plan as tables and sentences, for `rlcore plan` and the studio."""

from dataclasses import asdict

from rlcore.commands.plan import Plan, Planner
from rlcore.core.errors import UserError
from rlcore.core.roles import kind_of
from rlcore.monitor.console import print_rows, say
from rlcore.planning.hardware import GIB, Hardware
from rlcore.planning.memory import model_bytes
from rlcore.planning.option import Fit, Option
from rlcore.planning.workload import replies_per_step

Row = dict[str, str]  # by the columns' titles. A cell that does not apply is empty
_FITS = {Fit.YES: "yes", Fit.TIGHT: "tight", Fit.HOST_TOO_SMALL: "not the host", Fit.NO: "no"}


def print_plan(planner: Planner, hardware: Hardware, shown: int) -> None:
    recipe, sizer = planner.recipe, planner.sizer
    size, dtype = model_bytes(sizer.models["policy"], 1) / 1e9, "float32" if sizer.itemsize == 4 else "bfloat16"
    say(f"model    {recipe.model.path}: {size:.3g} billion parameters in {dtype}")
    for role in filter(lambda role: kind_of(role) == "teacher", sizer.models):
        teacher, size = recipe.side_models[role].config, model_bytes(sizer.models[role], 1) / 1e9
        say(f"teacher  {teacher.path}: {size:.3g} billion parameters, {teacher.placement}")
    say(f"devices  {hardware.count} x {hardware.memory_gib:g} GiB, of which {hardware.room / GIB:.1f} count as usable")
    say(f"batch    {batch_text(planner)}")
    plan = planner.plan(hardware, shown)
    _print(layouts_table(plan))
    say(
        "Headroom is the GiB left free on the fullest GPU during an update. Host is the GiB of host memory used on "
        "the fullest node."
    )
    say("Times are estimates, in seconds. Use them to compare layouts, and measure the first few.")
    for line in remarks(planner, plan):
        say(line)
    say("\nGiB on the fullest GPU")
    _print(memory_table(plan))
    if not (best := plan.best).fits:
        raise UserError(planner.shortage(hardware, best))
    say(_microbatch_line(best, planner))
    if best.host_memory:
        say(_host_line(best))
    say(f"\nRecommended:\n  {'the recipe as it is' if best is plan.own else ' '.join(planner.overrides(best))}")


def batch_text(planner: Planner) -> str:
    work, replies = planner.sizer.work, replies_per_step(planner.recipe)
    text = (
        f"{work.prompts:,} prompts of {work.prompt:,} tokens x {work.group_size} replies of up to {work.reply:,}, "
        f"and of {planner.lengths.mean:,.0f} on average"
    )
    return text + f"; a step generates {replies:,} replies" * (replies not in (0, work.prompts * work.group_size))


def layouts_table(plan: Plan) -> list[Row]:
    """The recipe's own layout, and then the best."""
    return [{"layout": name} | _settings(option) | _estimates(option) for name, option in _named(plan)]


def memory_table(plan: Plan) -> list[Row]:
    """For the recipe's own layout and the first."""
    return [
        {"layout": name} | {part.replace("kv_", "KV "): _gib(size) for part, size in asdict(option.memory).items()}
        for name, option in _named(plan)
        if name in ("recipe", "1")
    ]


def remarks(planner: Planner, plan: Plan) -> list[str]:
    lines = [planner.note] if planner.note else []
    if not plan.own:
        lines.append(f"The recipe's own layout cannot run here: {plan.obstacle}")
    elif plan.own.placement.replicas and not plan.own.in_flight:
        lines.append("The recipe's own engines have no room for one reply; see rollout.kv_cache_gib and rollout.tp.")
    return lines


def _named(plan: Plan) -> list[tuple[str, Option]]:
    own = [("recipe", plan.own)] if plan.own else []
    return own + [(str(number), option) for number, option in enumerate(plan.found, 1)]


def _settings(option: Option) -> Row:
    recipe, placement, layout = option.recipe, option.placement, option.placement.layout
    degrees = {"TP": layout.tp, "CP": layout.cp, "PP": layout.pp, "VPP": layout.vpp, "DP": layout.dp}
    degrees |= {"EP": recipe.parallel.ep, "expert TP": recipe.parallel.expert_tp}  # maybe only a teacher has experts
    row = {name: str(size) if size > 1 or name in ("TP", "PP", "DP") else "" for name, size in degrees.items()}
    replica = f"{'EP' if recipe.rollout.ep > 1 else 'TP'}{placement.engine_tp}"
    row["engines"] = f"{placement.replicas} x {replica}" if placement.replicas else ""
    savings = {
        "selective": recipe.train.recomputation == "selective",
        "recompute": recipe.train.recomputation == "full",
        "offload": recipe.train.offload,
        "host optim": recipe.optim.offload,
        "critic's host optim": recipe.critic.optim.offload,
        "sharded": layout.shard_parameters,
    }
    row["with"] = ", ".join(name for name, is_on in savings.items() if is_on)
    return row | {"tokens": str(recipe.train.max_tokens_per_microbatch)}


def _estimates(option: Option) -> Row:
    time, generates = option.time, bool(option.time.generate)
    return {
        "in flight": f"{option.in_flight:,}" if generates else "",
        "headroom": f"{option.headroom / GIB:.1f}",
        "host": _gib(option.host_memory),
        "generate": _seconds(time.generate),
        "train": _seconds(time.forward + time.update),
        "move": _seconds(time.offload + time.sync),
        "step": _seconds(time.step),
        "fits": _FITS[option.fit],
    }


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f}" if size else ""


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{int(seconds < 100)}f}" if seconds else ""


def _print(rows: list[Row]) -> None:
    print_rows(list(rows[0]), [list(row.values()) for row in rows])


def _microbatch_line(option: Option, planner: Planner) -> str:
    batches, work = planner.sizer.pack(option.recipe, option.placement.layout).batches, planner.sizer.work
    line = (
        f"With the best layout and replies at their limit, a DP rank runs a mini-batch as {batches.count:,} "
        f"micro-batch(es) of up to {batches.groups * work.length(batches.samples):,} tokens, "
        f"and {batches.samples} sample(s) share a prompt."
    )
    return line + " The longest sample leaves little memory to spare." * (option.fit == Fit.TIGHT)


def _host_line(option: Option) -> str:
    recipe = option.recipe
    uses = {
        "offload": recipe.train.offload,
        "the optimizer": recipe.optim.offload or recipe.critic.optim.offload,
        "the routes": recipe.rollout.replay_routing,
        "the teacher's hidden states": recipe.algorithm.has_exact_kl,
        "a background checkpoint's copy": recipe.checkpoint.enabled and recipe.checkpoint.overlap,
    }
    names = " and ".join(name for name, is_on in uses.items() if is_on)
    return f"It needs {_gib(option.host_memory)} GiB of host memory on its fullest node, for {names}."
