"""A sweep's folder: its trials' runs, and how each has ended. docs/tuning.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlcore.api.sweep.trials import Trial
from rlcore.config.changes import guarded_changes
from rlcore.config.load import load_recipe, to_yaml
from rlcore.config.schema import Recipe
from rlcore.controller.run_folder import LOCK_FILE, RunFolder, take_lock
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import replace_text, writing
from rlcore.core.version import __version__
from rlcore.formats.hf_folder import read_json

FORMAT_VERSION = 1
MARKER_FILE = "sweep.json"


@dataclass
class SweepFolder:
    path: Path
    trials: dict[str, dict[str, Any]]  # by folder name

    @classmethod
    def at(cls, path: Path) -> "SweepFolder":
        """Writes nothing."""
        if not (marker := path / MARKER_FILE).is_file():
            own = (LOCK_FILE, f"{MARKER_FILE}.partial-")
            if path.exists() and (not path.is_dir() or any(not file.name.startswith(own) for file in path.iterdir())):
                raise UserError(f"run.dir={path} is already in use, and not by a sweep; choose a new or empty folder")
            return cls(path, {})
        content = read_json(marker)
        if content.get("format") != FORMAT_VERSION or not isinstance(content.get("trials"), dict):
            raise UserError(f"{marker} is not of format {FORMAT_VERSION}, which this rlcore reads; upgrade it")
        return cls(path, content["trials"])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK_FILE).open("a+")
        with lock:
            take_lock(lock, self.path)
            self.trials = self.at(self.path).trials
            self.save()
            yield

    def is_finished(self, trial: Trial) -> bool:
        """With this very recipe. One with more steps extends its run."""
        is_done = self.record_of(trial).get("state") == "finished" and RunFolder(trial.path).has_results
        return is_done and self._last_recipe(trial) == _comparable(trial.recipe)

    def check_unchanged(self, trial: Trial) -> None:
        before = self._last_recipe(trial) if RunFolder(trial.path).has_results else None
        if before and not trial.recipe.run.allow_changes and (changes := guarded_changes(before, trial.recipe)):
            raise UserError(
                f"the trial {trial.label} has run in {self.path} with other settings ({'; '.join(changes)}); "
                "for a new sweep, set another run.dir"
            )

    def record_of(self, trial: Trial) -> dict[str, Any]:
        return self.trials.get(trial.path.name, {})

    def begin(self, trial: Trial) -> None:
        self.note(trial, state="stopped", error=None)
        with writing(file := self._recipe_file(trial)):
            file.parent.mkdir(exist_ok=True)
            replace_text(file, to_yaml(trial.recipe))

    def note(self, trial: Trial, **fields: object) -> None:
        self.trials[trial.path.name] = self.record_of(trial) | {"values": trial.choice, **fields}
        self.save()

    def save(self) -> None:
        content = {"format": FORMAT_VERSION, "rlcore": __version__, "trials": self.trials}
        with writing(file := self.path / MARKER_FILE):
            replace_text(file, json.dumps(content, indent=2))

    def _recipe_file(self, trial: Trial) -> Path:
        return self.path / "recipes" / f"{trial.path.name}.yaml"

    def _last_recipe(self, trial: Trial) -> Recipe | None:
        if not (file := self._recipe_file(trial)).is_file():
            return None
        with blamed_on(str(file)):
            return _comparable(load_recipe(str(file)))


def _comparable(recipe: Recipe) -> Recipe:
    """The sweep's folder may have moved."""
    return replace(recipe, run=Recipe().run, log=Recipe().log)
