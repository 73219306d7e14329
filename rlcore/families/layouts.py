"""Which layouts fit a model."""

from dataclasses import replace

from rlcore.config.schema.models import SplitConfig
from rlcore.core.errors import UserError
from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.layers.kind import SplitSize


def check_split(parallel: SplitConfig, model: Architecture, key: str = "parallel", whose: str = "this model's") -> None:
    """Refuse degrees that the model cannot take. `key` is the block's name in the recipe."""
    degrees = {"tp": parallel.tp, "pp": parallel.pp, "ep": parallel.ep, "expert_tp": parallel.expert_tp}
    if model.implementation == "transformers" and (split := [name for name, size in degrees.items() if size > 1]):
        raise UserError(
            f"{key}.{split[0]}={degrees[split[0]]} needs a family that says how {whose} layers are split, but it runs "
            f"as transformers' module; use {key}.dp, and for a large model {key}.shard_parameters=true"
        )
    for name, degree in {"tp": parallel.tp, "ep": parallel.ep, "expert_tp": parallel.expert_tp}.items():
        _check_divides(f"{key}.{name}", degree, whose, [size for size in model.split_sizes() if size.degree == name])
    if parallel.shard_parameters and (obstacle := model.sharding_obstacle):
        raise UserError(f"{key}.shard_parameters=true cannot shard {whose} layers: {obstacle}")
    if parallel.cp > 1:
        _check_context_split(parallel, model, key, whose)
    if parallel.pp * parallel.vpp > model.layers:
        stages = f"{key}.pp={parallel.pp}" + (f" x {key}.vpp={parallel.vpp}" if parallel.vpp > 1 else "")
        raise UserError(f"{stages} exceeds {whose} {model.layers} layers; use fewer stages")
    if parallel.stage_layers and sum(parallel.stage_layers) != model.layers:
        raise UserError(f"{key}.stage_layers={parallel.stage_layers} must add up to {whose} {model.layers} layers")


def check_has_experts(parallel: SplitConfig, model: Architecture, key: str = "parallel") -> None:
    """For the model that the block belongs to. A dense model beside one with experts just ignores these keys."""
    for name, degree in {"ep": parallel.ep, "expert_tp": parallel.expert_tp}.items():
        if degree > 1 and not model.expert_layers:
            raise UserError(f"{key}.{name}={degree} has no effect: this model has no experts")


def _check_context_split(parallel: SplitConfig, model: Architecture, key: str, whose: str) -> None:
    if obstacle := model.context_parallel_obstacle:
        raise UserError(f"{key}.cp={parallel.cp} cannot split {whose} sequences: {obstacle}; set {key}.cp=1")
    on_a_rank = f" on each of {parallel.tp} TP ranks" if parallel.tp > 1 else ""
    sizes = [size for size in model.split_sizes() if size.degree == "cp"]
    sizes = [size._replace(size=size.size // parallel.tp, name=size.name + on_a_rank) for size in sizes]
    _check_divides(f"{key}.cp", parallel.cp, whose, sizes)


def _check_divides(key: str, degree: int, whose: str, sizes: list[SplitSize]) -> None:
    for each in sizes:
        if not each.allows(degree):
            *smaller, largest = [str(valid) for valid in range(1, 257) if all(other.allows(valid) for other in sizes)]
            choices = f"{', '.join(smaller)} or {largest}" if smaller else largest
            fault = f"does not divide {whose} {each.size} {each.name}"
            if each.channels > 1:
                fault += (
                    f", nor is it a multiple of that number that divides their {each.size * each.channels} channels"
                )
            raise UserError(f"{key}={degree} {fault}; use {choices}")


def layout_for(parallel: SplitConfig, model: Architecture, dp: int) -> Layout:
    # Spare layers go to the earlier stages, because the last one also computes the logits.
    stages = parallel.pp * parallel.vpp
    each, spare = divmod(model.layers, stages)
    stage_layers = tuple(parallel.stage_layers or (each + (stage < spare) for stage in range(stages)))
    dense = Layout(
        parallel.tp,
        dp,
        stage_layers,
        parallel.sequence_parallel,
        parallel.vpp,
        cp=parallel.cp,
        shard_parameters=parallel.shard_parameters,
    )
    if not model.expert_layers:
        return dense
    # Without sequence parallelism, every TP rank would send each token to its experts.
    return replace(dense, sequence_parallel=parallel.tp > 1, ep=parallel.ep, expert_tp=parallel.expert_tp)
