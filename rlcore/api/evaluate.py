"""`rlcore eval`: a run's own evaluation, on any models of one architecture."""

from collections.abc import Sequence
from dataclasses import replace

from rlcore.api.candidates import Candidate, Target
from rlcore.api.data_warnings import warn_of_data
from rlcore.api.identity import snapshot_code
from rlcore.api.launch import launcher_for
from rlcore.api.model_files import ModelFiles, read_models
from rlcore.api.preflight import place_models, with_absolute_paths, worker_setup
from rlcore.api.revisions import with_commits, with_date
from rlcore.api.run_data import DataReader, reward_pool
from rlcore.api.wiring import Wiring
from rlcore.config.load import to_yaml
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import LoraConfig
from rlcore.config.schema.running import RayConfig
from rlcore.controller.eval_folder import EvalFolder
from rlcore.core.errors import UserError
from rlcore.core.roles import Role
from rlcore.core.workers import Worker
from rlcore.monitor.console import progress, say
from rlcore.monitor.eval_table import print_table


def evaluate(target: Target, wanted: Sequence[str], output: str | None) -> EvalFolder:
    """The workers start once, and take each model's weights in turn."""
    recipe, candidates = with_date(with_absolute_paths(target.recipe)), target.candidates(wanted)
    roles, code = _roles(recipe), snapshot_code(recipe)
    folder = EvalFolder.at(output, target.name)
    with launcher_for(recipe) as launcher, reward_pool(recipe, code=code) as pool:
        # DPO's loss needs the starting model as its reference, so the ranks begin with that one.
        first = recipe.model.path if "reference" in roles else candidates[0].path
        placed = place_models(with_commits(_with_model(recipe, first), roles), roles, launcher)
        policy = placed.models["policy"]
        others = {each.path: _read_alike(recipe, each, policy) for each in candidates if each.path != first}
        data = DataReader(placed.recipe, policy, pool).read()
        warn_of_data(data)
        setup = replace(worker_setup(placed, data.longest_sequence), trains=False, code=code)
        sources = {path: files.with_weights() for path, files in others.items()} | {first: setup.source}
        shared = setup.shared_files | {each.label: sources[each.path].folder / "config.json" for each in candidates}
        say("\n".join(placed.summary[1:]))
        folder.begin(to_yaml(replace(placed.recipe, ray=RayConfig())))
        workers = launcher.start(replace(setup, shared_files=shared), setup.placement, recipe.parallel.threads)
        parts, loaded = Wiring(placed, data, workers), first
        for candidate in candidates:
            if candidate.path != loaded:
                trainers, loaded = workers.subset(placed.placement.trainer_ranks), candidate.path
                trainers.call_all(Worker.load_policy, sources[loaded]).result()
            parts.learner.sync_weights(candidate.step)
            parts.floors.restore({})  # a model's figures must not depend on the models before it
            for name, run in parts.evaluator().sets.items():
                sampling = data.eval_tasks[name].spec.sampling if name in data.eval_tasks else None
                total = len(data.held_out[name]) * (sampling.samples if sampling else 1)
                with progress(f"evaluating {candidate.label} on {name}", total) as advance:
                    if sampling:
                        parts.rollouts.advance = advance
                    folder.add(candidate.label, candidate.path, name, run(), sampling)
    print_table(folder.results)
    say(f"The results and the samples are in {folder.path}")
    return folder


def _roles(recipe: Recipe) -> list[Role]:
    needs_reference = recipe.algorithm.name == "dpo" and recipe.eval.metric == "loss"
    if needs_reference and recipe.sft.steps:
        raise UserError("eval cannot load the reference of DPO after an SFT warm-up; set eval.metric=reward")
    needed: dict[Role, object] = {"policy": True, "reference": needs_reference, "reward": recipe.reward.model.path}
    return [role for role, is_needed in needed.items() if is_needed]


def _with_model(recipe: Recipe, path: str) -> Recipe:
    """A trained adapter comes merged with its model."""
    revision = recipe.model.revision if path == recipe.model.path else None
    return replace(recipe, model=replace(recipe.model, path=path, revision=revision, lora=LoraConfig()))


def _read_alike(recipe: Recipe, candidate: Candidate, first: ModelFiles) -> ModelFiles:
    own = read_models(_with_model(recipe, candidate.path), ["policy"])["policy"]
    traits = {
        "architecture": lambda files: replace(files.architecture, text_config=None, padding_id=None),
        "tokenizer": lambda files: (files.chat.vocabulary, files.chat.stop_ids),
        "chat template": lambda files: files.chat.template_text,
    }
    for trait in (trait for trait, of in traits.items() if of(own) != of(first)):
        raise UserError(
            f"{candidate.path} has another {trait} than {first.path}; evaluate each by a command of its own"
        )
    return own
