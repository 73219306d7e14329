"""A run's folder. docs/runs.md describes its format."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rlcore.core import scheduler, torchrun
from rlcore.core.errors import UserError
from rlcore.core.files import (
    NotWritten,
    expanded,
    partial_name,
    read_json,
    remove_folder,
    remove_partials,
    replace_text,
    sync,
    writing,
)
from rlcore.core.version import __version__
from rlcore.formats import checkpoint
from rlcore.monitor.diagnosis.finding import Failure
from rlcore.run.holder import LOCK_FILE, Holder, holder_of, is_held, locked
from rlcore.run.log import METRICS_FILE
from rlcore.run.relaunch import Launch

FORMAT_VERSION = 3
MARKER_FILE = "run.json"
_RESULTS = (METRICS_FILE, "samples", "traces", "final", checkpoint.FOLDER)
State = Literal["running", "finished", "failed", "stopped"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, text: str | Path) -> "RunFolder":
        """To read, in any format so far."""
        path = expanded(text).absolute()
        if not os.path.isfile(path / MARKER_FILE):  # noqa: PTH113 (or a long name)
            if not os.path.isdir(path):  # noqa: PTH112
                raise UserError(f"{text} is not a folder; name a run's folder, such as runs/quickstart-<id>")
            near = [*runs_under(path), *(each for each in path.parents if (each / MARKER_FILE).is_file())]
            advice = f"; did you mean {os.path.relpath(near[0])}?" if near else ""
            raise UserError(f"{text} is not a run's folder: it has no {MARKER_FILE}{advice}")
        checked_format(path, str(text))
        return cls(path)

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def has_results(self) -> bool:
        return any((self.path / name).exists() for name in _RESULTS)

    @property
    def finished_at(self) -> int | None:
        """The last step, if nothing is left to do for it."""
        return read_json(self.path / MARKER_FILE).get("finished_at")

    def mark(self, *, finished_at: int | None) -> None:
        self._change_marker(finished_at=finished_at, failure=None)

    @property
    def failure(self) -> Failure | None:
        """The error with which the last start has ended."""
        match read_json(self.path / MARKER_FILE).get("failure"):
            case {"step": int(step), "sign": str(sign), "message": str(message)}:
                return Failure(step, sign, message)
        return None

    def note_failure(self, failure: Failure) -> None:
        with suppress(NotWritten):  # the error at hand matters more
            self._change_marker(failure=asdict(failure))

    @property
    def launch(self) -> Launch:
        """How its last start was made."""
        with suppress(TypeError):
            return Launch(**read_json(self.path / MARKER_FILE).get("launch", {}))
        return Launch()

    def note_launch(self, launch: Launch) -> None:
        self._change_marker(launch=asdict(launch))

    @property
    def holder(self) -> Holder | None:
        """The process that runs it. If it is not running, the process that was killed while it did."""
        return holder_of(self.path / LOCK_FILE)

    @property
    def state(self) -> State:
        if is_held(self.path / LOCK_FILE):
            return "running"
        is_of_format_1 = "finished_at" not in read_json(self.path / MARKER_FILE)
        if self.finished_at or (is_of_format_1 and self.final.is_dir()):
            return "finished"
        return "failed" if self.failure else "stopped"

    def identity(self) -> str:
        """By which a store and a logger know the run, wherever its folder moves. It is made when first asked for."""
        if not (known := read_json(self.path / MARKER_FILE).get("id")):
            self._change_marker(id=(known := secrets.token_hex(8)))
        return str(known)

    def _change_marker(self, **changes: object) -> None:
        file = self.path / MARKER_FILE
        marker = (read_json(file) if file.exists() else {}) | {"format": FORMAT_VERSION, "rlcore": __version__}
        with writing(file):
            replace_text(file, json.dumps(marker | changes))

    @contextmanager
    def probe(self) -> Iterator[Path]:
        """A file with a new name. A node that sees it sees this folder, not another one at the same path."""
        file = partial_name(self.path / ".probe")
        with writing(file):
            file.touch()
        try:
            yield file
        finally:
            file.unlink()

    @contextmanager
    def replacing_final(self) -> Iterator[Path]:
        """Yields a name for the new one. Only the controller commits: a rank may outlive it by a moment."""
        new = partial_name(self.final)
        yield new
        with writing(self.final):
            remove_folder(self.final)
            new.rename(self.final)
            sync(self.path)

    def remove_leftovers(self) -> None:
        remove_partials(self.path)
        remove_partials(self.path / checkpoint.FOLDER)


def runs_under(folder: Path) -> list[Path]:
    """The newest first. A sweep's lie one level further down."""
    markers = [file for depth in range(4) for file in folder.glob("*/" * depth + MARKER_FILE)]
    started = {}
    for marker in markers:
        with suppress(OSError):  # it may have been removed meanwhile
            started[marker.parent] = marker.stat().st_mtime
    return sorted(started, key=started.__getitem__, reverse=True)


def path_of(run_dir: str | None, recipe_name: str) -> Path:
    return expanded(run_dir or default_path(recipe_name)).absolute()


def default_path(recipe_name: str) -> Path:
    """The same after a requeue by Slurm, and after a restart by torchrun."""
    moment, token = time.time(), secrets.token_hex(3)
    if agent := torchrun.restarting_agent():
        moment, token = agent.create_time(), f"{agent.pid:06x}"
    job = scheduler.job_id() or f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}-{token}"
    return Path("runs", f"{recipe_name}-{job}")


def checked_format(path: Path, name: str) -> int:
    version = read_json(path / MARKER_FILE).get("format")
    if not isinstance(version, int):
        raise UserError(f"{name} is not a run's folder: its {MARKER_FILE} is not rlcore's")
    if version > FORMAT_VERSION:
        raise UserError(f"{name} has format {version}, and this rlcore reads up to {FORMAT_VERSION}; upgrade rlcore")
    return version


@contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    """Take a run's folder, or a new or empty one. A run that ends with no result and no failure leaves it empty."""
    folder = RunFolder(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        _check_kind(path)
    except OSError as error:
        raise UserError(f"run.dir={path} cannot be written: {error.strerror}") from None
    with locked(path):
        try:
            folder.remove_leftovers()
            if not (path / MARKER_FILE).exists():
                folder.mark(finished_at=None)
            yield folder
        finally:
            folder.remove_leftovers()
            if not folder.has_results and not ((path / MARKER_FILE).exists() and folder.failure):
                for logs in ("tensorboard", "wandb"):
                    shutil.rmtree(path / logs, ignore_errors=True)
                for file in (folder.recipe, path / MARKER_FILE, path / LOCK_FILE):
                    file.unlink(missing_ok=True)


def _check_kind(path: Path) -> None:
    if not (path / MARKER_FILE).exists():
        if saved := checkpoint.by_step(path):
            remedy = f"set checkpoint.start_from={saved[max(saved)]} and a new run.dir"
            raise UserError(
                f"run.dir={path} has checkpoints, but no {MARKER_FILE}; copy that file from the original run too, or "
                f"{remedy}"
            )
        # A run that was killed in its first moment has left no more than these.
        if any(not file.name.startswith((LOCK_FILE, f"{MARKER_FILE}.partial-")) for file in path.iterdir()):
            raise UserError(
                f"run.dir={path} is already in use: it holds files that are not a run's; choose a new or empty folder"
            )
        return
    if checked_format(path, f"run.dir={path}") == 1:
        raise UserError(
            f"run.dir={path} is already in use, by a run of format 1, which saved no checkpoints to resume from; "
            "choose another folder"
        )
