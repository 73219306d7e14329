"""A run's checkpoint as a whole: its manifest, its checksums and its folders. docs/checkpoints.md has the format."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.core.errors import UserError
from rlcore.core.files import write_json
from rlcore.core.roles import Role
from rlcore.core.version import __version__

# Format 3 has its groups' tokens as lists of numbers.
# Format 2 lacks the floors, the kinds of failure and some fingerprints. Format 1 also lacks groups, draws and a store.
FORMAT_VERSION = 4
MANIFEST_FILE = "checkpoint.json"
RECIPE_FILE = "recipe.yaml"
INTERIM_FILE = "interim"  # marks one that was saved only by the clock; it is empty, and not in the manifest
KEEP_FILE = "keep"  # likewise marks one that another run uses as its model
FOLDER = "checkpoints"  # in a run folder
Hasher = Callable[[Sequence[Path]], Sequence[str | OSError | None]]  # None for a file that is checked later


class Damaged(UserError):
    """A file is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    """One whose files are all as they were written."""

    folder: Path
    progress: dict[str, Any]  # the controller's state
    fingerprints: dict[str, str]  # of what the recipe only names, by its key
    roles: list[Role]

    @property
    def step(self) -> int:
        return int(self.progress["step"])


def folder_of(role: Role, checkpoint: Path) -> Path:
    """The policy is at the top, so that a checkpoint is also a model."""
    return checkpoint if role == "policy" else checkpoint / role


def by_step(run: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first."""
    names = {path: re.fullmatch(r"step_([1-9]\d*)", path.name) for path in (run / FOLDER).glob("step_*")}
    return dict(sorted((int(name[1]), path) for path, name in names.items() if name and path.is_dir()))


def write_manifest(checkpoint: Checkpoint, known: Mapping[Path, str]) -> None:
    """`known` has the checksums that the writers took on the way."""
    folder = checkpoint.folder
    files = {file: _sha256(file) for file in folder.rglob("*") if file not in known and file.is_file()} | dict(known)
    content = {
        "rlcore": __version__,
        "progress": checkpoint.progress,
        "fingerprints": checkpoint.fingerprints,
        "roles": checkpoint.roles,
        "files": {file.relative_to(folder).as_posix(): checksum for file, checksum in sorted(files.items())},
    }
    write_json({"format": FORMAT_VERSION, "sha256": _checksum_of(content), "content": content}, folder / MANIFEST_FILE)


def hash_here(files: Sequence[Path]) -> Sequence[str | OSError]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(checksum_or_error, files))


def checksum_or_error(file: Path) -> str | OSError:
    try:
        return _sha256(file)
    except OSError as error:
        return error


def open_checkpoint(folder: Path, hash_files: Hasher = hash_here) -> Checkpoint:
    """Has every byte read, and compared with the manifest."""
    try:
        content = _read_manifest(folder / MANIFEST_FILE)
        files = {folder / name: checksum for name, checksum in content["files"].items()}
        for file, checksum in zip(files, hash_files(list(files)), strict=True):
            if isinstance(checksum, OSError):
                raise checksum
            if checksum not in (None, files[file]):
                raise Damaged(f"{file} does not match its checksum")
    except FileNotFoundError as error:
        raise Damaged(f"{error.filename} is missing") from None
    except OSError as error:  # no proof of damage: the disk or the permissions may come back
        raise UserError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return Checkpoint(folder, content["progress"], content["fingerprints"], content["roles"])


def step_of(folder: Path) -> int:
    """Reads only the manifest."""
    return int(_read_manifest(folder / MANIFEST_FILE)["progress"]["step"])


def newest_intact(run: Path, passed_over: Callable[[Path, str], None], hash_files: Hasher) -> Checkpoint | None:
    """None if the run has no checkpoint. `passed_over` gets each newer one and its fault, if one is intact."""
    faults: dict[Path, str] = {}
    for folder in reversed(by_step(run).values()):
        try:
            checkpoint = open_checkpoint(folder, hash_files)
        except Damaged as error:
            faults[folder] = str(error)
            continue
        for damaged, fault in faults.items():
            passed_over(damaged, fault)
        return checkpoint
    if faults:
        raise Damaged(
            f"every checkpoint of {run} is damaged, so the run cannot resume. rlcore has not changed any of them: "
            f"{'; '.join(faults.values())}"
        )
    return None


def _read_manifest(file: Path) -> Any:
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT_VERSION:
            raise UserError(
                f"{file.parent} has checkpoint format {manifest['format']}, from a newer rlcore; this one reads up to "
                f"{FORMAT_VERSION}, so upgrade rlcore"
            )
        if manifest["format"] >= 1 and manifest["sha256"] == _checksum_of(manifest["content"]):
            return manifest["content"]
    except (ValueError, KeyError, TypeError):
        pass
    raise Damaged(f"{file} does not match its checksum")


def _checksum_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
