"""What `rlcore eval` is pointed at: the recipe that it follows, and the models that it compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlcore.api.resume import chosen_checkpoint
from rlcore.config.compose import Override, Source, key_of, shipped_recipes
from rlcore.config.load import recipe_to_evaluate
from rlcore.config.schema import Recipe
from rlcore.controller.run_folder import MARKER_FILE, RunFolder
from rlcore.core.errors import UserError
from rlcore.core.files import expanded
from rlcore.formats import checkpoint, hf_folder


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
                raise UserError(f"model.path has no effect on the evaluation of {text}; name a model by --checkpoint")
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
        return str(folder.final if folder.finished_at and folder.final.is_dir() else chosen_checkpoint(self.run).folder)

    def _named(self, word: str) -> list[str]:
        if word in ("start", "0"):
            return [hf_folder.resolve_path(self.recipe.model.path)]
        if self.run and "/" not in word:
            return _in_run(self.run, word)
        path = expanded(word).absolute()
        if (path / MARKER_FILE).is_file():
            return [Target(word, self.recipe, path)._usual()]
        if "/" not in word and not path.is_dir():
            raise UserError(f"--checkpoint {word!r} is no folder; steps and names such as best need a run's folder")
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
