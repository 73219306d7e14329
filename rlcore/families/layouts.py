"""Which layouts fit a model."""

from rlcore.config.schema import SplitConfig
from rlcore.core.errors import UserError
from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture


def check_split(parallel: SplitConfig, model: Architecture, key: str = "parallel", whose: str = "this model's") -> None:
    """Refuse a TP or PP that the model cannot take. `key` is the block's name in the recipe."""
    sizes = {"attention heads": model.heads, "key-value heads": model.kv_heads, "MLP channels": model.ffn}
    valid = [str(tp) for tp in range(1, model.heads + 1) if all(size % tp == 0 for size in sizes.values())]
    choices = " or ".join(filter(None, [", ".join(valid[:-1]), valid[-1]]))
    for name, size in sizes.items():
        if size % parallel.tp:
            raise UserError(f"{key}.tp={parallel.tp} does not divide {whose} {size} {name}; use {choices}")
    if parallel.pp > model.layers:
        raise UserError(f"{key}.pp={parallel.pp} exceeds {whose} {model.layers} layers; use fewer stages")
    if parallel.stage_layers and sum(parallel.stage_layers) != model.layers:
        raise UserError(f"{key}.stage_layers={parallel.stage_layers} must add up to {whose} {model.layers} layers")


def layout_for(parallel: SplitConfig, model: Architecture, dp: int) -> Layout:
    # Spare layers go to the earlier stages, because the last one also computes the logits.
    each, spare = divmod(model.layers, parallel.pp)
    stage_layers = parallel.stage_layers or [each + (stage < spare) for stage in range(parallel.pp)]
    return Layout(parallel.tp, dp, tuple(stage_layers), parallel.sequence_parallel)
