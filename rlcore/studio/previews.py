"""The data's first rows, and the planner's estimate. Each may reach the hub or a database, so it waits for its tab."""

import json
import shlex
from itertools import islice
from typing import Any

import streamlit as st

from rlcore.config.schema import Recipe
from rlcore.config.sets import evaluation_sets, training_sets
from rlcore.core.errors import UserError
from rlcore.monitor.console import printable
from rlcore.studio import plain

ROWS = 5


def data_preview(recipe: Recipe) -> None:
    from rlcore.tasks.data.rows import column, column_names
    from rlcore.tasks.data.sources import read_rows, resolve_path

    specs = [spec for spec in [*training_sets(recipe), *evaluation_sets(recipe)] if spec.data.path]
    if not specs:
        st.info("Fill in `data.path` to see its first rows.")
    for spec in specs:
        st.markdown(f"**`{spec.key}`**")
        with plain.problems_shown("This set cannot be used yet"):
            spec.data.path = resolve_path(spec.data.path or "")
            rows = list(islice(read_rows(spec.data, spec.key), ROWS))
            plain.show(f"Columns: {', '.join(column_names(rows[0][1]))}")
            st.dataframe([{printable(str(name)): _cell(value) for name, value in row.items()} for _, row in rows])
            if not recipe.is_supervised:  # whose rows may be whole chats
                where, first = rows[0]
                prompt = column(first, spec.data.prompt_key, f"{spec.key}.prompt_key", where)
                st.caption("The first prompt")
                plain.show(_cell(prompt))
    st.caption("`rlcore check` reads every row, applies the chat template and tries the reward.")


def _cell(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))[:2000]


def memory_estimate(recipe: Recipe) -> None:
    left, right = st.columns(2)
    devices = left.number_input("GPUs", 1, 4096, 1, key="devices")
    memory = right.number_input("GiB of each", 1, 1024, 80, key="memory")
    with plain.problems_shown("No estimate"), st.spinner("Reading the model's config"):
        from rlcore.api.plan import Hardware, Planner, no_layout, shortage, table_of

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
