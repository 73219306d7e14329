"""The Recipes tab: the settings in which the chosen runs differ."""

from contextlib import suppress
from functools import lru_cache
from html import escape
from pathlib import Path

import streamlit as st

from rlcore.config.keys import as_typed, leaves, settings_of
from rlcore.config.load import recipe_to_plan
from rlcore.core.errors import UserError, blamed_on
from rlcore.monitor.console import printable
from rlcore.run.folder import RunFolder
from rlcore.studio.run_status import Stamp, stamp_of
from rlcore.studio.widgets import REFRESH_SECONDS, problems_shown

Settings = dict[str, str]  # by key, each value as one writes it in an override
_STYLE = """<style>
.differences {overflow-x: auto; font-size: 0.875rem}
.differences table {border-collapse: collapse}
.differences :is(th, td) {padding: 0.3rem 0.8rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top}
.differences td {white-space: pre-wrap; overflow-wrap: anywhere; min-width: 7rem}
.differences .other {background: #eab30830}
</style>"""


@st.fragment(run_every=REFRESH_SECONDS)
def recipes_tab(runs: dict[str, Path]) -> None:
    settings = {}
    for name, run in runs.items():
        with problems_shown("A recipe cannot be read"):
            settings[name] = _settings_of(run)
    if len(settings) < 2:
        st.info("Tick two or more runs to see how their recipes differ.")
    elif not (differing := differences(list(settings.values()))):
        st.info("These runs have the same recipe.")
    else:
        st.caption("Only the settings that differ are listed. A value is marked if it is not the first run's.")
        st.html(f'{_STYLE}<div class="differences"><table>{_table(list(settings), differing)}</table></div>')


def differences(settings: list[Settings]) -> dict[str, list[str]]:
    """Each run's value for every key on which they disagree."""
    values = {key: [own.get(key, "not set") for own in settings] for key in {key: 0 for own in settings for key in own}}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def distinctions(runs: dict[str, Path]) -> dict[str, str]:
    """Such as `optim.lr=1e-05` for each run, if so little tells them apart. Default names say nothing of that."""
    settings = {}
    for name, run in runs.items():
        with suppress(UserError):  # the tab says why
            settings[name] = _settings_of(run)
    differing = {key: row for key, row in differences(list(settings.values())).items() if not key.startswith("run.")}
    notes = {name: " ".join(f"{key}={row[at]}" for key, row in differing.items()) for at, name in enumerate(settings)}
    return notes if all(len(note) <= 50 for note in notes.values()) else {}


def _table(names: list[str], differing: dict[str, list[str]]) -> str:
    """Whichever there are more of, runs or settings, go down the page."""
    rows = [["<th></th>", *(f"<th>{escape(name)}</th>" for name in names)]]
    for key, values in differing.items():
        cells = (f'<td class="{"same" if value == values[0] else "other"}">{escape(value)}</td>' for value in values)
        rows.append([f"<th>{escape(key)}</th>", *cells])
    if len(names) > max(3, len(differing)):
        rows = [list(column) for column in zip(*rows, strict=True)]
    return "".join(f"<tr>{''.join(row)}</tr>" for row in rows)


def _settings_of(run: Path) -> Settings:
    if not (stamp := stamp_of(file := RunFolder(run).recipe)):
        raise UserError(f"{run} has no {file.name}")
    return _loaded(file, stamp)


@lru_cache(maxsize=256)
def _loaded(file: Path, _: Stamp) -> Settings:
    """Through the schema, so that a key which an older run lacks has its default."""
    with blamed_on(str(file)):
        settings = settings_of(recipe_to_plan(str(file)))
    return {printable(key): printable(as_typed(value)) for key, value in leaves(settings)}
