"""`rlcore eval`: a run's own evaluation, on any models of one architecture."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rlcore.chat.marked_text import Decode
from rlcore.checkpoints.verifying import hash_if_small, hasher_on
from rlcore.cluster.launch import launcher_for
from rlcore.commands.eval_folder import EvalFolder
from rlcore.config.compose import Override, Source, key_of, shipped_recipes
from rlcore.config.load import recipe_to_evaluate, to_saved_yaml
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import LoraConfig
from rlcore.core.errors import UserError
from rlcore.core.files import expanded
from rlcore.core.roles import Role
from rlcore.formats import checkpoint, hf_folder
from rlcore.monitor.console import print_table, progress, say
from rlcore.run.data import DataReader, RunData, reward_pool, warn_of_data
from rlcore.run.episode_workers import episode_workers
from rlcore.run.evaluation import evaluate_set
from rlcore.run.folder import MARKER_FILE, RunFolder
from rlcore.run.identity import snapshot_code
from rlcore.run.model_files import ModelFiles, read_models, verify_starting_checkpoints
from rlcore.run.resolve import place_models, with_absolute_paths, with_commits, with_date, worker_setup
from rlcore.run.resume import chosen_checkpoint
from rlcore.run.runtime import Runtime, running


class Candidate(NamedTuple):
    label: str
    path: str

    @property
    def step(self) -> int:
        """How far it has been trained, as a reward may ask."""
        folder = Path(self.path)
        if (folder / checkpoint.MANIFEST_FILE).is_file():
            return checkpoint.step_of(folder)
        return (RunFolder(folder.parent).finished_at or 0) if _is_final(folder) else 0


@dataclass(frozen=True)
class Target:
    name: str
    recipe: Recipe
    run: Path | None = None
    own: Path | None = None  # the checkpoint or final model that was named

    @classmethod
    def of(cls, text: Source, overrides: Sequence[Override]) -> "Target":
        """A run's folder, one of its checkpoints, its final model, a recipe, or a model."""
        if not isinstance(text, str):
            return cls("recipe", recipe_to_evaluate(text, overrides))
        path = expanded(text).absolute()
        is_run, is_checkpoint = ((path / name).is_file() for name in (MARKER_FILE, checkpoint.MANIFEST_FILE))
        if is_run or is_checkpoint or _is_final(path):
            if {"model", "model.path"} & set(map(key_of, overrides)):
                raise UserError(f"model.path has no effect on the evaluation of {text}; name a model with --checkpoint")
            file = (path if is_run or is_checkpoint else path.parent) / checkpoint.RECIPE_FILE
            recipe = recipe_to_evaluate(str(file), overrides)
            return cls(path.name, recipe, run=path) if is_run else cls(path.name, recipe, own=path)
        is_recipe = path.is_file() or text in shipped_recipes() or path.suffix in (".yaml", ".yml")
        if not is_recipe and (path.is_dir() or "/" in text):
            return cls(path.name, recipe_to_evaluate({}, [f"model.path={text}", *overrides]))
        return cls(path.stem, recipe_to_evaluate(text, overrides))

    def candidates(self, wanted: Sequence[str]) -> list[Candidate]:
        words = [word for text in wanted for word in ([text] if Path(text).exists() else text.split(","))]
        paths = dict.fromkeys(path for word in words for path in self._named(word.strip())) or [self._usual()]
        start = hf_folder.resolve_path(self.recipe.model.path) if self.run or self.own else None
        labels = ["start" if path == start else Path(path).name for path in paths]
        return [
            Candidate(label if labels.count(label) == 1 else f"{number}-{label}", path)
            for number, (label, path) in enumerate(zip(labels, paths, strict=True), start=1)
        ]

    def _usual(self) -> str:
        if not self.run:
            return str(self.own or hf_folder.resolve_path(self.recipe.model.path))
        folder = RunFolder(self.run)
        return str(
            folder.final
            if folder.finished_at and folder.final.is_dir()
            else chosen_checkpoint(self.run, hash_if_small).folder
        )

    def _named(self, word: str) -> list[str]:
        if word in ("start", "0"):
            return [hf_folder.resolve_path(self.recipe.model.path)]
        if self.run and "/" not in word:
            return _in_run(self.run, word)
        path = expanded(word).absolute()
        if (path / MARKER_FILE).is_file():
            return [Target(word, self.recipe, path)._usual()]
        if "/" not in word and not path.is_dir():
            raise UserError(
                f"--checkpoint {word!r} is not a folder; steps and names such as best work only when the target is a "
                "run's folder"
            )
        return [hf_folder.resolve_path(word)]


def _is_final(folder: Path) -> bool:
    return folder == RunFolder(folder.parent).final and folder.is_dir() and (folder.parent / MARKER_FILE).is_file()


def _in_run(run: Path, word: str) -> list[str]:
    steps = checkpoint.by_step(run)
    known = {str(step): [folder] for step, folder in steps.items()}
    known |= {name: [(run / name).resolve()] for name in ("best", "final") if (run / name).is_dir()}
    known |= {"all": list(steps.values())} if steps else {}
    if (name := word.removeprefix("step_")) not in known:
        raise UserError(f"{run} has no checkpoint {word!r}; choose from start, {', '.join(known)}, or give a path")
    return [str(folder) for folder in known[name]]


def evaluate(target: Target, wanted: Sequence[str], output: str | None) -> EvalFolder:
    """The workers start once, and take each model's weights in turn."""
    recipe, candidates = with_date(with_absolute_paths(target.recipe)), target.candidates(wanted)
    roles, code = _roles(recipe), snapshot_code(recipe)
    folder = EvalFolder.at(output, target.name)
    with launcher_for(recipe) as launcher, reward_pool(recipe, code=code) as pool, ExitStack() as cleanup:
        # DPO's loss needs the starting model as its reference, so the ranks begin with that one.
        first = recipe.model.path if "reference" in roles else candidates[0].path
        placed = place_models(with_commits(_with_model(recipe, first), roles), roles, launcher, trains=False)
        policy = placed.models["policy"]
        others = {each.path: _read_alike(recipe, each, policy) for each in candidates if each.path != first}
        verify_starting_checkpoints(others.values(), hasher_on(launcher, placed.placement, recipe.parallel.threads))
        data = DataReader(placed.recipe, policy, pool).read()
        warn_of_data(data)
        setup = replace(worker_setup(placed, data.longest_sequence), trains=False, code=code)
        sources = {path: files.with_weights() for path, files in others.items()} | {first: setup.source}
        shared = setup.shared_files | {each.label: sources[each.path].folder / "config.json" for each in candidates}
        say("\n".join(placed.summary[1:]))
        folder.begin(to_saved_yaml(placed.recipe))
        players = cleanup.enter_context(episode_workers(placed, launcher, data, code))
        workers = launcher.start(replace(setup, shared_files=shared), setup.placement, recipe.parallel.threads)
        with running(placed, workers, players) as runtime:
            loaded = first
            for candidate in candidates:
                if candidate.path != loaded:
                    runtime.load_policy(sources[loaded := candidate.path])
                _evaluate_loaded(candidate, runtime, placed.recipe, data, folder, policy.chat.decode)
    print_table(folder.results)
    say(f"The results and the samples are in {folder.path}")
    return folder


def _evaluate_loaded(
    candidate: Candidate, runtime: Runtime, recipe: Recipe, data: RunData, folder: EvalFolder, decode: Decode
) -> None:
    if runtime.rollouts:
        runtime.update_engines(candidate.step)
        runtime.rollouts.floors.restore({})  # a model's figures must not depend on the models before it
    for name, rows in data.held_out.items():
        sampling = data.eval_tasks[name].spec.sampling if name in data.eval_tasks else None
        total = len(rows) * (sampling.samples if sampling else 1)
        with progress(f"evaluating {candidate.label} on {name}", total) as advance:
            result = evaluate_set(runtime, recipe, data, name, partial(advance, 1))
        folder.add(candidate.label, candidate.path, name, result, sampling, decode)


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
            f"{candidate.path} has another {trait} than {first.path}; evaluate each with a separate command"
        )
    return own
