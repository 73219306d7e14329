"""The data's first rows, and the planner's estimate. Each may reach the hub or a database, so it waits for its tab."""

import json
import shlex
from itertools import islice
from typing import Any

import streamlit as st

from rlcore.config.schema import Recipe
from rlcore.config.sets import evaluation_sets, training_sets
from rlcore.core.errors import UserError
from rlcore.studio import plain

ROWS, _COLUMNS = 1000, 40


def data_preview(recipe: Recipe) -> None:
    from rlcore.data.rows import column
    from rlcore.data.sources import read_rows, resolve_path

    specs = [spec for spec in [*training_sets(recipe), *evaluation_sets(recipe)] if spec.data.path]
    if not specs:
        st.info("Fill in `data.path` to see its first rows.")
        return
    left, right = st.columns(2)
    by_key = {spec.key: spec for spec in specs}
    spec = by_key[left.selectbox("Set", list(by_key))]
    number = right.number_input("Row", 1, ROWS, 1)
    with plain.problems_shown("This set cannot be used yet"):
        spec.data.path = resolve_path(spec.data.path or "")
        *_, (where, row) = islice(read_rows(spec.data, spec.key), number)
        plain.show(where)
        with st.container(border=True):
            for name, value in islice(row.items(), _COLUMNS):
                label, content = st.columns([1, 3])
                with label:
                    plain.show(str(name))
                with content:
                    plain.show(_as_text(value))
        if not recipe.is_supervised:  # whose rows may be whole chats
            column(row, spec.data.prompt_key, f"{spec.key}.prompt_key", where)
    st.caption("`rlcore check` reads every row, applies the chat template and tries the reward.")


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value):
        return "\n".join(f"{message['role']}: {_as_text(message.get('content'))}" for message in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def memory_estimate(recipe: Recipe) -> None:
    left, right = st.columns(2)
    devices = left.number_input("GPUs", 1, 4096, 1, key="devices")
    memory = right.number_input("GiB of each", 1, 1024, 80, key="memory")
    with plain.problems_shown("No estimate"), st.spinner("Reading the model's config"):
        from rlcore.commands.plan import Hardware, Planner, no_layout, shortage, table_of

        hardware, planner = Hardware(devices, memory), Planner.of(recipe)
        if not (found := planner.options(hardware)):
            raise UserError(no_layout(hardware))
        best, work = found[0], planner.sizer.work
        st.metric(
            "Peak on the fullest GPU", f"{best.memory.peak / 2**30:.1f} of {hardware.room / 2**30:.1f} usable GiB"
        )
        st.caption(f"For prompts of {work.prompt} tokens and replies of {work.reply}, by `rlcore plan`.")
        rows = table_of(found[:8], planner.sizer)
        first = ["fits", "peak"]
        st.dataframe(
            rows,
            column_order=first + [name for name in rows[0] if name not in first and any(row[name] for row in rows)],
        )
        if not best.fits:
            return plain.problem("It does not fit", shortage(planner, hardware, best))
        st.caption("The first layout's overrides")
        st.code(shlex.join(planner.overrides(best)), language=None, wrap_lines=True)
