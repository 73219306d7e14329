"""The groups in a checkpoint's state. They go into a JSONL file, and the state refers to them by line number."""

import json
from pathlib import Path
from typing import Any

from rlcore.buffer.records import decode_group, encode_group
from rlcore.core.trajectory import Group

FILE = "buffer.jsonl"
_LINE = f"line of {FILE}"


def write_groups(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes the state's groups into the folder. Returns the state as plain JSON, with a reference for each group."""
    groups: list[Group] = []

    def reference_to(group: Group) -> dict[str, int]:
        groups.append(group)
        return {_LINE: len(groups)}

    plain: dict[str, Any] = json.loads(json.dumps(state, default=reference_to))
    if groups:
        with (folder / FILE).open("wb") as file:
            file.writelines(encode_group(group) + b"\n" for group in groups)
    return plain


def read_groups(plain: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The inverse of `write_groups`."""
    if not (folder / FILE).exists():
        return plain
    with (folder / FILE).open() as file:
        groups = [decode_group(json.loads(line)) for line in file]
    state: dict[str, Any] = json.loads(
        json.dumps(plain), object_hook=lambda block: groups[block[_LINE] - 1] if _LINE in block else block
    )
    return state
