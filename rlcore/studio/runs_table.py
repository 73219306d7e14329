"""The table of runs, in which the user also ticks those to show.

Streamlit's own table keeps its selection as row numbers, which point to other runs as soon as one starts.
"""

import math
import time
from html import escape
from pathlib import Path
from typing import NamedTuple

import streamlit as st

from rlcore.monitor.console import printable
from rlcore.studio import address, chosen_runs
from rlcore.studio.run_status import RunStatus

_KEY = "runs-table"
_WORDS = ("Run", "Status", "Algorithm")  # columns that are first sorted upward; numbers are first sorted downward
_table = st.components.v2.component(
    "runs_table",
    html='<div class="frame"></div>',
    css=Path(__file__).with_suffix(".css").read_text(encoding="utf-8"),
    js=Path(__file__).with_suffix(".js").read_text(encoding="utf-8"),
)


class Cell(NamedTuple):
    text: str = ""
    value: str | float | None = None  # to sort by


def runs_table(statuses: dict[str, RunStatus]) -> None:
    """`statuses` has the newest run first."""
    scores = sorted({name for status in statuses.values() for name in status.scores}, key=_training_first)
    columns = [*_WORDS, "Step", *map(printable, scores), "Updated"]
    rows = {name: dict(zip(columns, _cells(name, status, scores), strict=True)) for name, status in statuses.items()}
    chosen, (sort_by, is_descending) = chosen_runs.chosen(), _order()
    names = list(rows)
    if sort_by in columns:
        values = {name: value for name in names if (value := rows[name][sort_by].value) is not None}
        names = sorted(values, key=values.__getitem__, reverse=is_descending) + [n for n in names if n not in values]

    def heading(column: str) -> str:
        order = f' aria-sort="{"descending" if is_descending else "ascending"}"' if column == sort_by else ""
        are_all = " checked" if rows and rows.keys() <= chosen.keys() else ""
        box = f'<input type="checkbox" aria-label="All listed runs"{are_all}>' if column == "Run" else ""
        return f'<th{order}>{box}<button value="{escape(column)}">{escape(column)}</button></th>'

    def line(name: str) -> str:
        _, status, *rest = (escape(cell.text) for cell in rows[name].values())
        tick = f' checked style="accent-color: {chosen_runs.colour_of(chosen[name])}"' if name in chosen else ""
        box = f'<input type="checkbox" aria-label="{escape(name)}" value="{escape(name)}"{tick}>'
        first = f'<td><label>{box}{escape(name)}</label></td><td class="{statuses[name].state}">{status}</td>'
        return f"<tr>{first}{''.join(f'<td>{text}</td>' for text in rest)}</tr>"

    head, body = "".join(map(heading, columns)), "".join(map(line, names))
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    _table(key=_KEY, data={"table": table}, on_ticks_change=_keep_ticks, on_sort_change=_keep_order)


def _training_first(score: str) -> tuple[bool, bool, str]:
    return score.startswith("eval/"), score != "rollout/reward", score


def _cells(name: str, status: RunStatus, scores: list[str]) -> list[Cell]:
    def score(metric: str) -> Cell:
        if (value := status.scores.get(metric)) is None or not math.isfinite(value):
            return Cell("missing" if metric in status.scores else "")
        return Cell(f"{value:.4g} (incomplete)") if metric in status.incomplete else Cell(f"{value:.4g}", value)

    return [
        Cell(name, name),
        Cell(status.label, status.label),
        Cell(printable(status.algorithm), status.algorithm),
        Cell(f"{status.step:,}" + (f" of {status.last_step:,}" if status.last_step else ""), status.step),
        *map(score, scores),
        Cell(_ago(time.time() - status.updated), status.updated) if status.updated else Cell(),
    ]


def _ago(seconds: float) -> str:
    for unit, length in {"days": 86400, "hours": 3600, "minutes": 60}.items():
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def _order() -> tuple[str, bool]:
    """The column to sort by, and whether downward."""
    text = "".join(address.read("sort") or [])
    return text.removeprefix("-"), text.startswith("-")


def _keep_order() -> None:
    if column := st.session_state[_KEY].get("sort"):
        before, was_descending = _order()
        is_descending = not was_descending if column == before else column not in _WORDS
        address.write("sort", ["-" * is_descending + column])


def _keep_ticks() -> None:
    if ticks := dict(st.session_state[_KEY].get("ticks") or []):
        chosen_runs.choose(name for name in [*chosen_runs.chosen(), *ticks] if ticks.get(name, True))
