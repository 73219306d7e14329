"""Files and folders. They are changed so that a kill or a power cut leaves the old state or the new one."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlcore.core.errors import RunError, UserError


class NotWritten(RunError):
    """The disk has refused it."""


def expanded(path: str | Path) -> Path:
    """With `~` replaced. pathlib's own would raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} must hold a JSON object")
    return values


def write_json(values: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")


def partial_name(path: Path) -> Path:
    """A new name beside `path`, for what is not complete yet, or no longer."""
    return path.with_name(f"{path.name}.partial-{secrets.token_hex(4)}")


def remove_partials(folder: Path) -> None:
    for leftover in folder.glob("*.partial-" + "[0-9a-f]" * 8):
        if leftover.is_dir() and not leftover.is_symlink():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_folder(partial: Path, folder: Path) -> None:
    """`folder` may exist if it is empty: the rename fails for any other."""
    for path in [*partial.rglob("*"), partial]:  # else a power cut could leave the name without the bytes
        sync(path)
    partial.rename(folder)
    sync(folder.parent)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields where to write what is to appear as `folder`."""
    partial = partial_name(folder)
    partial.mkdir(parents=True)
    try:
        yield partial
        commit_folder(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Half of it never stands under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(partial_name(folder.with_name("removed"))), ignore_errors=True)


def replace_text(file: Path, text: str) -> None:
    partial = partial_name(file)
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(what: Path) -> Iterator[None]:
    """A full disk is a message, not a traceback."""
    try:
        yield
    except OSError as error:
        name = what.with_name(what.name.partition(".partial-")[0])
        raise NotWritten(f"{name} was not written: {error.strerror or error}") from None
