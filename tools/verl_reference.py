"""Writes the tables of verl's keys at the end of docs/migrating.md. `make docs` runs it, and a test checks the page."""

from pathlib import Path

from rlcore.config.verl.table import MISSING_FEATURES, NOT_NEEDED, WITH_COUNTERPART, Row

PAGE = Path(__file__).parents[1] / "docs/migrating.md"
_MARK = "<!-- The rest is made from rlcore/config/verl/table.py by `make docs`. Edit that file, not this part. -->\n"


def page() -> str:
    parts = [PAGE.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK]
    for title, rows in WITH_COUNTERPART.items():
        cells = [[_names(row.names), _names(row.keys), f"{_values(row)} {row.note}".strip()] for row in rows]
        parts.append(_table(title, ["verl", "rlcore", "Conversion, if the value does not carry over"], cells))
    for title, rows in {
        "No counterpart: not needed": NOT_NEEDED,
        "No counterpart: not supported": MISSING_FEATURES,
    }.items():
        parts.append(_table(title, ["verl", "Why"], [[_names(row.names), row.note] for row in rows]))
    return "\n".join(parts)


def _table(title: str, head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in [head, *rows]]
    return "".join([f"### {title}\n\n", lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def _names(names: str, joint: str = ", ") -> str:
    return joint.join(f"`{name}`" for name in names.split())


def _values(row: Row) -> str:
    by_meaning: dict[str, list[str]] = {}
    for value, overrides in row.values.items():
        by_meaning.setdefault(overrides, []).append(value)
    return " ".join(
        f"For {_names(' '.join(values), ' or ')}, " + (f"write `{overrides}`." if overrides else "leave it out.")
        for overrides, values in by_meaning.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
