"""Writes docs/keys.md from the recipe's schema. `make docs` runs it, and a test fails while the page is behind."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from rlcore.config.keys import Entry, as_typed, entries_of, leaves, on_resume
from rlcore.config.schema.learning import ALGORITHM_DEFAULTS

PAGE = Path(__file__).parents[1] / "docs/keys.md"
_HEAD = """<!-- Made from rlcore/config/schema/ by `make docs`. Edit the schema, not this page. -->
# Recipe keys

[Recipes and overrides](recipes.md) says how to write a recipe. Batch sizes count prompts for the whole job, and need
not divide by the number of devices. A step is one rollout and its updates.

The column Resume says whether a run may change a key when it [resumes](checkpoints.md): a `free` one always, a
`guarded` one with `run.allow_changes=true`, and a `fixed` one never.
"""


def page() -> str:
    parts, listed = [_HEAD], dict[tuple[str, ...], str]()
    for entry in entries_of().values():
        guide = f"{entry.declared.guide}.md"
        title = (PAGE.parent / guide).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        rows = _rows(entries_of(entry.hint), f"{entry.name}.", listed) if entry.is_block else [_row(entry.name, entry)]
        intro = f"{entry.meaning if entry.is_block else ''} See [{title}]({guide}).".strip()
        parts.append(
            "\n".join(
                [
                    f"## {entry.name}\n\n{intro}\n",
                    "| Key | Default | Resume | Meaning |",
                    "|---|---|---|---|",
                    *rows,
                    "",
                ]
            )
        )
    return "\n".join(parts)


def _rows(entries: dict[str, Entry], prefix: str, listed: dict[tuple[str, ...], str]) -> Iterator[str]:
    """Where an inner block has many settings of an earlier one, they share one row."""
    repeated: dict[str, list[str]] = {}
    for entry in (entry for entry in entries.values() if not entry.is_block and not entry.named_block):
        first = listed.setdefault((entry.name, entry.meaning, repr(entry.default)), prefix[:-1])
        if first != prefix[:-1] and prefix.count(".") > 1:
            repeated.setdefault(first, []).append(entry.name)
    repeated = {block: names for block, names in repeated.items() if len(names) > 3}
    for block, names in repeated.items():
        resume = " or ".join(sorted({on_resume(prefix + name) for name in names}))
        yield f"| `{prefix}*` | | {resume} | As in `{block}`: `{'`, `'.join(names)}`. |"
    for entry in entries.values():
        key = prefix + entry.name
        if entry.is_block or entry.named_block:
            if entry.meaning:
                yield f"| `{key}` | | | {entry.meaning} |"
            inner = f"{key}.NAME." if entry.named_block else f"{key}."
            yield from _rows(entries_of(entry.named_block or entry.hint), inner, listed)
        elif not any(entry.name in names for names in repeated.values()):
            yield _row(key, entry)


def _row(key: str, entry: Entry) -> str:
    default = "required" if entry.default == MISSING else _shown(entry.default)
    by_value: dict[str, list[str]] = {}
    for algorithm, own in ALGORITHM_DEFAULTS.items():
        if key in (values := dict(leaves(own))):
            by_value.setdefault(_shown(values[key]), []).append(algorithm)
    default += "".join(f"; {value} for {', '.join(names)}" for value, names in by_value.items())
    choices = f" One of {', '.join(f'`{each}`' for each in entry.choices)}." if entry.choices else ""
    bounds = [
        rule.demand.removeprefix("must be ")
        for rule in entry.declared.rules
        if rule.demand.startswith(("must be at ", "must be above", "must be below"))
    ]
    limits = f" {', '.join(bounds).capitalize()}." if bounds else ""
    return f"| `{key}` | {default} | {on_resume(key)} | {entry.meaning}{choices}{limits} |"


def _shown(value: Any) -> str:
    return f"`{value:g}`" if isinstance(value, float) else f"`{as_typed(value).replace(chr(39), '')}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
