"""Reading a run's metrics and samples, which may be written at this moment or have been torn by a kill."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlcore.core.errors import UserError

METRICS_FILE = "metrics.jsonl"
_SAMPLE_TYPES = {"group": int, "prompt": str, "response": str, "finish_reason": str, "reward": float | int | None}


@dataclass(frozen=True)
class Lines:
    rows: list[dict[str, Any]] = field(default_factory=list)
    damage: str | None = None  # says which were left out


def read_metrics(run: Path) -> Lines:
    def is_valid(row: dict[str, Any]) -> bool:
        return type(row.get("step")) is int and all(isinstance(value, float | int | None) for value in row.values())

    return _read(run / METRICS_FILE, is_valid)


def samples_file(run: Path, step: int) -> Path:
    return run / "samples" / f"step_{step}.jsonl"


def sampled_steps(run: Path) -> list[int]:
    names = (file.stem.removeprefix("step_") for file in (run / "samples").glob("step_*.jsonl"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_samples(run: Path, step: int) -> Lines:
    def is_valid(row: dict[str, Any]) -> bool:
        return all(name in row and isinstance(row[name], kind) for name, kind in _SAMPLE_TYPES.items())

    return _read(samples_file(run, step), is_valid)


def _read(file: Path, is_valid: Callable[[dict[str, Any]], bool]) -> Lines:
    try:
        lines = file.read_bytes().splitlines()
    except FileNotFoundError:
        return Lines()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    rows, bad = [], []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and is_valid(row):
            rows.append(row)
        elif line.strip():
            bad.append(number)
    if not bad:
        return Lines(rows)
    if bad == [len(lines)] and not lines[-1].rstrip().endswith(b"}"):
        return Lines(rows, f"the last line of {file} is half-written, and is left out")
    return Lines(rows, f"{len(bad)} line(s) of {file} are damaged, and are left out; the first is line {bad[0]}")
