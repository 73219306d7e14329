"""`rlcore train`: where the controller's side and the workers' side meet."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from rlcore.algorithms.checks import checked_algorithm
from rlcore.algorithms.registry import Algorithm
from rlcore.api.launch import launcher_for
from rlcore.api.preflight import place_models, with_absolute_paths, worker_setup
from rlcore.api.run_data import read_data
from rlcore.api.wiring import Wiring
from rlcore.config.load import to_yaml
from rlcore.config.schema import RayConfig, Recipe
from rlcore.controller import run_folder
from rlcore.controller.loop import run_loop
from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture
from rlcore.monitor.console import say, warn
from rlcore.tasks.scorer import Scorer


def train(recipe: Recipe, name: str) -> None:
    """`name` goes into the default `run.dir`."""
    path = Path(recipe.run.dir or run_folder.default_path(name)).expanduser().absolute()
    recipe = with_absolute_paths(recipe)
    has_rule = recipe.generates and recipe.reward.name
    with launcher_for(recipe) as launcher, Scorer(recipe.reward) if has_rule else nullcontext() as scorer:
        algorithm = checked_algorithm(recipe)
        placed = place_models(recipe, algorithm.roles, launcher.devices, launcher.name)
        recipe = placed.recipe
        _advise_on_experts(recipe, placed.models["policy"].architecture)
        data = read_data(recipe, placed.models["policy"], scorer.answer_need if scorer else "nothing")
        recipe.train.steps = steps = _steps(recipe, data.rows)
        setup = worker_setup(placed, data.longest_prompt)
        # A cluster's address belongs to one launch, like the folder.
        with run_folder.claim(path, to_yaml(replace(recipe, ray=RayConfig()))) as folder:
            summary = [_method(recipe, algorithm), *placed.summary, *_sizes(recipe, steps, data.rows)]
            say("\n".join([*summary, f"folder  {path}"]))
            with folder.probe() as probe:
                setup = replace(setup, shared_files=setup.shared_files | {"run.dir": probe})
                workers = launcher.start(setup, setup.placement, recipe.parallel.threads)
            parts = Wiring(placed, data, workers, scorer)
            run_loop(parts.phases(algorithm, steps), parts.learner, parts.evaluator(), folder)
    say(f"The trained model is in {folder.final}")


def _advise_on_experts(recipe: Recipe, policy: Architecture) -> None:
    is_rounded = recipe.model.dtype == "bfloat16" and not recipe.is_supervised
    if policy.experts and is_rounded and not recipe.algorithm.behave_imp_weight_cap:
        warn(
            "in bf16, engine and trainer send some tokens to different experts; "
            "algorithm.behave_imp_weight_cap=5 corrects for that"
        )


def _steps(recipe: Recipe, rows: int) -> int:
    steps = recipe.train.steps or -(-rows // recipe.train.prompts_per_step)
    if recipe.critic.warmup_steps >= steps:
        raise UserError(
            f"critic.warmup_steps={recipe.critic.warmup_steps} would freeze the policy for all of train.steps={steps}"
        )
    return steps


def _method(recipe: Recipe, algorithm: Algorithm) -> str:
    config, loss = recipe.algorithm, algorithm.policy_loss
    if recipe.is_supervised:
        return f"method  {config.name}"
    clips = f" at -{config.clip_low:g}/+{config.clip_high:g}" if loss.takes("clip_high") else ""
    details = {
        f"advantage {algorithm.estimator.name}" + ", whitened" * config.whiten: True,
        f"loss {loss.name}{clips}, by {config.aggregation}": True,
        f"KL {config.kl_coef:g} in the {config.kl_in}": config.kl_coef,
        f"overlong penalty {config.overlong_penalty:g}": config.overlong_penalty,
        "dynamic sampling": config.dynamic_sampling.enabled,
    }
    return f"method  {config.name}: {'; '.join(text for text, applies in details.items() if applies)}"


def _sizes(recipe: Recipe, steps: int, rows: int) -> list[str]:
    train, size = recipe.train, recipe.algorithm.group_size
    prompts = train.prompts_per_step
    batch = f"{prompts} rows" if recipe.is_supervised else f"{prompts} prompts x {size} samples = {prompts * size}"
    epochs = f" x {train.update_epochs} epochs" if train.update_epochs > 1 else ""
    warm_up = f"{recipe.sft.steps} steps of SFT, then " if recipe.sft.steps else ""
    at_least = "at least " * recipe.algorithm.dynamic_sampling.enabled
    return [
        f"batch   {batch} per step, in {train.minibatches} mini-batch(es){epochs}",
        f"length  {warm_up}{steps} steps = {at_least}{steps * prompts / rows:.3g} epochs of {rows} tasks",
    ]
