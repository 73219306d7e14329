"""Writing a folder that appears only when it is complete."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields where to write. `folder` may exist if it is empty: the rename fails for any other."""
    partial = folder.with_name(f"{folder.name}.partial-{secrets.token_hex(4)}")
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):  # else a power cut could leave the name without the bytes
            descriptor = os.open(file, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
