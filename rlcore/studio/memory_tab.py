"""The builder's Memory tab: the planner's estimate for the recipe as it stands, and below it other layouts."""

import shlex

import streamlit as st

from rlcore.cluster.placement import Devices, place
from rlcore.commands.plan import Plan, Planner
from rlcore.commands.plan_report import Row, batch_text, layouts_table, memory_table, remarks
from rlcore.core.errors import UserError
from rlcore.planning.hardware import GIB, Hardware
from rlcore.planning.option import Fit, Option
from rlcore.studio.editor import Editor
from rlcore.studio.review import Review
from rlcore.studio.widgets import show_problem, show_text

_LAYOUTS_SHOWN = 8


def memory_tab(editor: Editor, review: Review) -> str:
    """Returns the messages that it shows."""
    planner, fewest, refusal = None, 1, ""
    inputs, estimate, others = st.columns(2), st.container(), st.container()
    try:
        with estimate, st.spinner("Reading the model's config"):
            planner = Planner.of(review.recipe_to_plan())
        fewest = place(planner.recipe, planner.sizer.models, Devices("cuda")).size
    except (UserError, OSError) as error:
        refusal = str(error)
    usual = "If it is empty, the fewest GPUs that the layout can run on."
    gpus = inputs[0].number_input("GPUs", 1, 9999, placeholder=str(fewest), help=usual, **editor.widget("gpus"))
    gib = inputs[1].number_input("GiB of each", 1, 999, **editor.widget("gpu_gib"))
    if not planner:
        with estimate:
            show_problem("No estimate", refusal)
        return refusal
    hardware = Hardware(gpus or fewest, gib)
    with estimate:
        messages = _own_layout(planner, hardware)
    with others, st.spinner("Looking for other layouts"):
        return f"{messages}\n{_other_layouts(editor, planner, hardware)}"


def _own_layout(planner: Planner, hardware: Hardware) -> str:
    try:
        own = planner.own_option(hardware)
    except UserError as error:
        show_problem(f"This layout cannot run on {hardware.count} GPU(s)", str(error))
        return str(error)
    st.metric("This layout's peak on the fullest GPU", f"{_gib(own.memory.peak)} of {_gib(hardware.room)} usable GiB")
    _verdict(own, hardware)
    plan = Plan(own, "", [])
    for remark in (messages := remarks(planner, plan)):
        show_text(remark)
    _show_table(layouts_table(plan), first=["fits", "step"])
    _show_table(memory_table(plan), first=["peak"])
    st.caption(f"By `rlcore plan`, for {batch_text(planner)}. Times are estimated seconds on H100s, and sizes GiB.")
    return "\n".join(messages)


def _verdict(own: Option, hardware: Hardware) -> None:
    if not own.fits:
        st.error("This layout does not fit.")
    elif own.fit == Fit.TIGHT:
        st.warning("This layout fits, but the longest sample leaves little memory to spare.")
    else:
        st.success("This layout fits.")
    if own.placement.size < hardware.count:
        st.warning(f"It uses only {own.placement.size} of the {hardware.count} GPUs.")


def _other_layouts(editor: Editor, planner: Planner, hardware: Hardware) -> str:
    try:
        plan = planner.plan(hardware, _LAYOUTS_SHOWN)
    except UserError as error:
        show_problem("No other layout runs here either", str(error))
        return str(error)
    if not plan.best.fits:
        show_problem("No other layout fits either", shortage := planner.shortage(hardware, plan.best))
        return shortage
    if fitting := [option for option in plan.found if option.fits]:
        with st.container(key="other layouts"):
            st.markdown("**Other layouts that fit, the best first**")
            _show_table(layouts_table(Plan(None, "", fitting)), first=["step"])
            if plan.best is not plan.own:
                overrides = planner.overrides(plan.best)
                st.code(shlex.join(overrides), language=None, wrap_lines=True)
                texts = dict(override.split("=", 1) for override in overrides)
                st.button("Use the best layout", on_click=editor.put, args=(texts,))
    return ""


def _gib(size: float) -> str:
    return f"{size / GIB:.1f}"


def _show_table(rows: list[Row], first: list[str]) -> None:
    """Without the columns that are empty."""
    others = [name for name in rows[0] if name not in (*first, "layout") and any(row[name] for row in rows)]
    st.dataframe(rows, column_order=first + others, hide_index=True)
