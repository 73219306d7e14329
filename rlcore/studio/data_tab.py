"""The builder's Data tab: a row of one of the recipe's sets, as the studio reads it."""

import json
from itertools import islice
from typing import Any

import streamlit as st

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.studio.row_sets import ROWS_CHECKED, row_sets
from rlcore.studio.widgets import show_problem, show_text

_MOST_ROWS, _MOST_COLUMNS = 1000, 40


def data_tab(recipe: Recipe) -> str:
    """Returns the message that it shows, if any."""
    if not (sets := {own.key: own for own in row_sets(recipe)}):
        st.info("Fill in `data.path` to see its first rows.")
        return ""
    left, right = st.columns(2)
    chosen = sets[left.selectbox("Set", list(sets), key="previewed set", persist_state="session")]
    number = right.number_input("Row", 1, _MOST_ROWS, key="previewed row", persist_state="session")
    try:
        rows = list(islice(chosen.rows(), max(number, ROWS_CHECKED)))
    except (UserError, OSError, ValueError) as error:
        message = str(error)
    else:
        _show_row(*rows[:number][-1])
        message = "\n".join(chosen.missing_columns(rows).values())
    if message:
        show_problem("This set cannot be used yet", message)
    st.caption("`rlcore check` reads every row, applies the chat template and tries the reward.")
    return message


def _show_row(where: str, row: dict[str, Any]) -> None:
    show_text(where)
    with st.container(border=True):
        for name, value in islice(row.items(), _MOST_COLUMNS):
            label, content = st.columns([1, 3])
            with label:
                show_text(str(name))
            with content:
                show_text(_as_text(value))


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value):
        return "\n".join(f"{message['role']}: {_as_text(message.get('content'))}" for message in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
