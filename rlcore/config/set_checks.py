"""Settings of task sets that contradict one another."""

from rlcore.config.schema import Recipe
from rlcore.config.sets import SetSpec, evaluation_sets, generated_sets, training_sets
from rlcore.core.errors import UserError


def check_sets(recipe: Recipe) -> None:
    data = recipe.data
    if data.path and data.sets:
        raise UserError("data.path and data.sets are both set; make that file one of the sets, and set data.path=null")
    weighted = [name for name, own in data.sets.items() if own.weight]
    if weighted and (others := [name for name in data.sets if name not in weighted]):
        raise UserError(f"data.sets.{weighted[0]} has a weight, so data.sets.{others[0]}.weight is required too")
    if recipe.sft.steps and data.sets and not recipe.sft.path:
        raise UserError("sft.path is required: with data.sets, the warm-up has no one file to read")
    if recipe.is_supervised and data.curriculum.name == "pass_rate":
        raise UserError(f"data.curriculum.name=pass_rate needs rewards, and {recipe.algorithm.name} has none")
    for spec in [*training_sets(recipe), *evaluation_sets(recipe)]:
        if not spec.data.path:
            raise UserError(f"{spec.key}.path is required; set it in the recipe, or add {spec.key}.path=...")
    for spec in generated_sets(recipe):
        _check_generated(recipe, spec)


def _check_generated(recipe: Recipe, spec: SetSpec) -> None:
    if not (spec.reward or recipe.reward.model.path or ":" in spec.workflow.name):
        raise UserError("reward.name=null leaves no reward; name one, or set reward.model.path")
    if spec.reward and not any(part.weight for part in spec.reward) and not recipe.reward.model.path:
        raise UserError(f"{spec.reward[0].key}.weight=0 leaves no reward; give one part a weight")
    sampling = spec.sampling
    if not sampling.temperature and (sampling.samples > 1 or sampling.top_k or sampling.top_p < 1):
        raise UserError(f"{spec.key} is greedy, so passes, top_k and top_p have no effect; set eval.preset=standard")
