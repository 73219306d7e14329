"""The runs in a folder: a table of all, and tabs on those that the user has ticked."""

from pathlib import Path

import streamlit as st

from rlcore.commands.doctor import Diagnosis, described, diagnose
from rlcore.monitor.console import printable
from rlcore.run.folder import MARKER_FILE, RunFolder, runs_under
from rlcore.run.log import METRICS_FILE
from rlcore.studio import address, chosen_runs
from rlcore.studio.curves_tab import curves_tab
from rlcore.studio.recipes_tab import recipes_tab
from rlcore.studio.run_status import ENDED_EARLY, RunStatus, resume_point, stamp_of, status_of
from rlcore.studio.runs_table import runs_table
from rlcore.studio.samples_tab import samples_tab
from rlcore.studio.widgets import REFRESH_SECONDS, problems_shown, show_text

Runs = dict[str, Path]  # by name


def runs_page(folder: Path) -> None:
    runs = _runs_in(folder)
    chosen_runs.take_in(list(runs))
    chosen = _chosen_of(runs)
    _overview(folder, chosen)
    if not chosen:
        return
    views = {"Curves": curves_tab, "Recipes": recipes_tab, "Doctor": _doctor_tab, "Samples": samples_tab}
    for tab, view in zip(
        st.tabs(list(views), **address.opened("tab", list(views), "Curves")), views.values(), strict=True
    ):
        if tab.open:
            with tab:
                view(chosen)


def _runs_in(folder: Path) -> Runs:
    return {
        printable(str(run.relative_to(folder)) if run != folder else run.absolute().name): run
        for run in runs_under(folder)
    }


def _chosen_of(runs: Runs) -> Runs:
    return {name: runs[name] for name in chosen_runs.chosen() if name in runs}


@st.fragment(run_every=REFRESH_SECONDS)
def _overview(folder: Path, in_tabs: Runs) -> None:
    """It renews itself, and the whole page whenever the tabs need other runs."""
    runs = _runs_in(folder)
    chosen_runs.take_in(list(runs))
    if _chosen_of(runs) != in_tabs:
        st.rerun()
    if not runs:
        st.info("There is no run yet. One appears here as soon as it starts in this folder:")
        return show_text(str(folder.absolute()))
    title, search, follow = st.columns([6, 3, 2], vertical_alignment="center")
    title.markdown(f"**Runs**: {len(in_tabs)} of {len(runs)} ticked")
    words = search.text_input(
        "Filter",
        placeholder="Filter by name or status",
        label_visibility="collapsed",
        **address.typed("filter"),
    )
    follow.toggle("Show runs that start", **address.one_of("follow", [True, False]))
    statuses = {name: status_of(run) for name, run in runs.items()}
    runs_table(
        {
            name: status
            for name, status in statuses.items()
            if all(word in f"{name} {status.label}".lower() for word in words.lower().split())
        }
    )
    with st.container():  # so that what follows keeps its place
        if absent := [name for name in chosen_runs.chosen() if name not in runs]:
            show_text(f"The address names runs that are not in {folder.absolute()}: {', '.join(absent)}")
            st.button("Forget them", on_click=chosen_runs.choose, args=[list(in_tabs)])
        if not in_tabs:
            st.info("Tick a run to see its curves and its samples.")
        _early_ends({name: (run, statuses[name]) for name, run in in_tabs.items() if statuses[name].cause})
    return None


def _early_ends(runs: dict[str, tuple[Path, RunStatus]]) -> None:
    if not runs:
        return
    kept = address.opened("ended", [True, False], len(runs) <= 2)
    # The label has no count, because Streamlit closes an expander whose label changes.
    with st.expander("Ticked runs that need attention", icon=":material/warning:", **kept):
        for name, (run, status) in runs.items():
            with st.container(gap="xxsmall"):
                show_text(f"{name}: {status.label}" + (f" after step {status.step:,}" if status.step else ""))
                with st.container(height=200 if status.cause.count("\n") > 8 else "content", border=False):
                    show_text(status.cause)
                if status.state in ENDED_EARLY:
                    _how_to_resume(RunFolder(run))


def _how_to_resume(folder: RunFolder) -> None:
    if not folder.recipe.is_file():  # an earlier release saved it only once the workers had started
        return show_text(f"It has saved no recipe. Give its command again, with run.dir={folder.path.absolute()}")
    with problems_shown("The run cannot be read"):
        instruction, command = folder.launch.how_to_resume(folder.path)
        show_text(f"{resume_point(folder.path)} {instruction}")
        st.code(printable(command), language=None, wrap_lines=True)
    return None


@st.cache_resource(max_entries=64, show_spinner="Checking every step")
def _diagnosis(run: Path, stamp: list[object]) -> Diagnosis:
    return diagnose(run)


@st.fragment(run_every=REFRESH_SECONDS)
def _doctor_tab(runs: Runs) -> None:
    for name, run in runs.items():
        with st.container(border=True), problems_shown("No diagnosis"):
            status = status_of(run)
            diagnosis = _diagnosis(run, [status.state, stamp_of(run / MARKER_FILE), stamp_of(run / METRICS_FILE)])
            damage = f"\n{diagnosis.damage}" if diagnosis.damage else ""
            show_text(f"{name}: {diagnosis.headline.replace(diagnosis.state, status.state)}{damage}")
            (st.warning if diagnosis.findings else st.success)(diagnosis.verdict)
            for finding in diagnosis.findings:
                heading, *details = described(finding)
                st.markdown(f"**{heading}**")
                show_text("\n".join(details))
            if slowest := diagnosis.bottleneck:
                st.markdown(f"**Speed: {slowest.title.lower()}**")
                show_text("\n".join(slowest.details))
