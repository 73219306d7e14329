"""`rlcore train`: where the controller's side and the workers' side meet."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

from rlcore.algorithms.checks import checked_algorithm
from rlcore.algorithms.registry import Algorithm
from rlcore.api.attempt import Attempt
from rlcore.api.checkpoint_contents import CheckpointContents
from rlcore.api.launch import launcher_for
from rlcore.api.preflight import PlacedModels, place_models, with_absolute_paths, worker_setup
from rlcore.api.resume import find_start
from rlcore.api.run_data import RunData, read_data
from rlcore.config.load import to_yaml
from rlcore.config.schema import RayConfig, Recipe, RunConfig
from rlcore.controller import run_folder
from rlcore.core import scheduler
from rlcore.core.errors import RankFailure, RunError, UserError
from rlcore.core.files import NotWritten
from rlcore.core.stop import StopRequest
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import SliceMap
from rlcore.formats.checkpoint import by_step
from rlcore.monitor.console import say, warn
from rlcore.tasks.scorer import Scorer


def train(recipe: Recipe, name: str) -> None:
    """`name` goes into the default `run.dir`."""
    path = Path(recipe.run.dir or run_folder.default_path(name)).expanduser().absolute()
    recipe, stop = with_absolute_paths(recipe), StopRequest(_time_to_stop(recipe.run))
    rule = Scorer(recipe.reward, stop.check) if recipe.generates and recipe.reward.name else nullcontext()
    with launcher_for(recipe, stop) as launcher, rule as scorer:
        algorithm = checked_algorithm(recipe)
        placed = place_models(recipe, algorithm.roles, launcher.devices, launcher.name)
        recipe = placed.recipe
        _advise_on_experts(recipe, placed.models["policy"].architecture)
        data = read_data(recipe, placed.models["policy"], scorer.answer_need if scorer else "nothing")
        recipe.train.steps = steps = _steps(recipe, data.rows)
        contents = _contents(placed, data)
        summary = [_method(recipe, algorithm), *placed.summary, *_sizes(recipe, steps, data.rows), f"folder  {path}"]
        with run_folder.claim(path) as folder:
            _run_with_restarts(Attempt(launcher, placed, algorithm, data, scorer, contents, folder, stop), summary)
    say(f"The trained model is in {folder.final}")


def _run_with_restarts(attempt: Attempt, summary: list[str]) -> None:
    recipe = attempt.placed.recipe
    limit = recipe.run.max_restarts if attempt.launcher.restarts_ranks and recipe.checkpoint.enabled else 0
    for restarts in count():
        start = find_start(attempt.folder, attempt.contents)
        if start is None:
            return say("This run is finished; a higher train.steps extends it.")
        if not restarts:
            say("\n".join(summary))
        if start.checkpoint:
            say(f"resume  after step {start.step}, from {start.checkpoint.folder}")
        elif attempt.folder.has_results:
            warn("this run has no checkpoint yet, so it starts again from the beginning")
        try:
            return attempt.run(start)
        except NotWritten as error:
            if saved := by_step(attempt.folder.path):
                remedy = "free some space or mend the disk, and the run continues from it"
                raise RunError(f"{error}\n{saved[max(saved)]} is intact: {remedy}") from None
            raise
        except RankFailure as failure:
            if restarts == limit or attempt.stop.status:
                raise
            warn(f"{failure}\nThe workers start anew: restart {restarts + 1} of run.max_restarts={limit}.")


def _time_to_stop(config: RunConfig) -> float:
    limit = time.time() + 60 * (config.max_minutes or math.inf)
    return min(limit, scheduler.time_to_stop(60 * config.margin_minutes))


def _contents(placed: PlacedModels, data: RunData) -> CheckpointContents:
    setup, fingerprints = worker_setup(placed, data.longest_prompt), data.fingerprints()
    for role, source in setup.sources.items():
        if (key := placed.models[role].key) not in fingerprints:
            fingerprints[key] = source.weights.fingerprint(SliceMap.of(source.architecture))
    # A cluster's address and the leave to change a run belong to one launch, like the folder.
    saved = replace(placed.recipe, ray=RayConfig(), run=replace(placed.recipe.run, allow_changes=False))
    return CheckpointContents(setup, to_yaml(saved), fingerprints)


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
