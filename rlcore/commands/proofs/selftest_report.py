"""The table of `rlcore selftest`, and its JSON file. docs/selftest.md describes that format."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlcore.core.files import replace_text, writing
from rlcore.monitor.console import printable, say

FORMAT_VERSION = 1
FILE = "selftest.json"
Status = Literal["passed", "failed", "skipped", "unfinished"]


@dataclass
class Row:
    check: str
    case: str
    kernels: str = ""
    status: Status = "unfinished"
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass
class Report:
    """It is saved before every check, so that a rank that takes the job down still leaves a record of where."""

    file: Path
    launcher: str
    device: str
    rows: list[Row]
    versions: dict[str, str] = field(default_factory=dict)

    def count(self, status: Status) -> int:
        return sum(row.status == status for row in self.rows)

    @property
    def has_passed(self) -> bool:
        return not self.count("failed") and not self.count("unfinished")

    def save(self) -> None:
        rows = [asdict(row) | {"figures": _as_json(row.figures)} for row in self.rows]
        head = {"format": FORMAT_VERSION, "passed": self.has_passed, "launcher": self.launcher, "device": self.device}
        with writing(self.file):
            replace_text(self.file, json.dumps(head | {"versions": self.versions, "rows": rows}, indent=2) + "\n")

    def show_header(self) -> None:
        self._show_line("check", "case", "kernels", "result", "")

    def show(self, row: Row) -> None:
        """A row is shown as soon as it ends. Of an error with a traceback, it takes the last line."""
        status = row.status.upper() if row.status == "failed" else row.status
        lines = row.detail.splitlines() or [""]
        self._show_line(row.check, row.case, row.kernels, status, lines[-1 if "Traceback" in row.detail else 0])

    def _show_line(self, check: str, case: str, kernels: str, status: str, detail: str) -> None:
        cells = {"check": check, "case": case, "kernels": kernels}
        padded = [text.ljust(max(len(getattr(row, name)) for row in self.rows)) for name, text in cells.items()]
        say("  ".join([*padded, status.ljust(7), printable(detail)]).rstrip())


def _as_json(figures: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity and no NaN."""
    return {name: None if isinstance(own, float) and not math.isfinite(own) else own for name, own in figures.items()}
