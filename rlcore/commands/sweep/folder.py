"""A sweep's folder: its trials' runs, and how each has ended. docs/tuning.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlcore.commands.sweep.trials import Trial, folder_name
from rlcore.config.keys import guarded_changes
from rlcore.config.load import load_recipe, to_yaml
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import read_json, replace_text, writing
from rlcore.core.version import __version__
from rlcore.run.folder import RunFolder
from rlcore.run.holder import LOCK_FILE, locked
from rlcore.run.log import read_metrics

FORMAT_VERSION = 1
MARKER_FILE = "sweep.json"


@dataclass
class SweepFolder:
    path: Path
    trials: dict[str, dict[str, Any]]  # by folder name
    _recipes: dict[str, Recipe] = field(default_factory=dict)  # as they were when this command began

    @classmethod
    def at(cls, path: Path) -> "SweepFolder":
        """Reads the sweep in `path`, or begins an empty one. It writes nothing."""
        if not (marker := path / MARKER_FILE).is_file():
            own = (LOCK_FILE, f"{MARKER_FILE}.partial-")
            if path.exists() and (not path.is_dir() or any(not file.name.startswith(own) for file in path.iterdir())):
                raise UserError(
                    f"run.dir={path} is already in use: it holds files that are not a sweep's; choose a new or empty "
                    "folder"
                )
            return cls(path, {})
        content = read_json(marker)
        if content.get("format") != FORMAT_VERSION or not isinstance(content.get("trials"), dict):
            raise UserError(f"{marker} is not of format {FORMAT_VERSION}, which this rlcore reads; upgrade rlcore")
        return cls(path, content["trials"])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            self.trials = self.at(self.path).trials
            self.save()
            yield

    def path_for(self, trial: Trial) -> Path:
        """A trial's run folder. The same recipe may have run under another name, when other keys were swept."""
        name, recipe = folder_name(trial.choice), _comparable(trial.recipe)
        alike = (other for other in self.trials if self._last_recipe(other) == recipe)
        return self.path / (name if name in self.trials else next(alike, name))

    def is_finished(self, trial: Trial) -> bool:
        """Whether it has finished with this very recipe. A recipe with more steps extends the run."""
        is_done = self.record_of(trial).get("state") == "finished" and RunFolder(trial.path).has_results
        return is_done and self._last_recipe(trial.path.name) == _comparable(trial.recipe)

    def check_unchanged(self, trial: Trial) -> None:
        recipe, before = trial.recipe, self._last_recipe(trial.path.name)
        if not before or not RunFolder(trial.path).has_results:
            return
        changes = [] if recipe.run.allow_changes else guarded_changes(before, recipe)
        reached = max((row["step"] for row in read_metrics(trial.path).rows), default=0) - recipe.sft.steps
        if recipe.train.steps and recipe.train.steps < reached:
            changes.append(f"it is past train.steps={recipe.train.steps}")
        if changes:
            raise UserError(
                f"the trial {trial.label} has run in {self.path} with other settings ({'; '.join(changes)}); "
                "for a new sweep, set another run.dir"
            )

    def changed_files(self, trial: Trial) -> list[str]:
        """The trial's files of data or code that have changed since it last started."""
        before = self.record_of(trial).get("files", {})
        return [name for name, checksum in trial.files().items() if before.get(name, checksum) != checksum]

    def record_of(self, trial: Trial) -> dict[str, Any]:
        return self.trials.get(trial.path.name, {})

    def begin(self, trial: Trial) -> None:
        self.note(trial, state="stopped", error=None, files=trial.files())
        with writing(file := self._recipe_file(trial.path.name)):
            file.parent.mkdir(exist_ok=True)
            replace_text(file, to_yaml(trial.recipe))

    def note(self, trial: Trial, **fields: object) -> None:
        self.trials[trial.path.name] = self.record_of(trial) | {"values": trial.choice, **fields}
        self.save()

    def save(self) -> None:
        content = {"format": FORMAT_VERSION, "rlcore": __version__, "trials": self.trials}
        with writing(file := self.path / MARKER_FILE):
            replace_text(file, json.dumps(content, indent=2))

    def _recipe_file(self, name: str) -> Path:
        return self.path / "recipes" / f"{name}.yaml"

    def _last_recipe(self, name: str) -> Recipe | None:
        if name not in self._recipes and (file := self._recipe_file(name)).is_file():
            with blamed_on(str(file)):
                self._recipes[name] = _comparable(load_recipe(str(file)))
        return self._recipes.get(name)


def _comparable(recipe: Recipe) -> Recipe:
    """Without `run` and `log`, which name the sweep's folder: that may have moved."""
    return replace(recipe, run=Recipe().run, log=Recipe().log)
