"""The runs in a folder: their curves, the doctor's findings and their samples."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import streamlit as st

from rlcore.commands.doctor import Diagnosis, described, diagnose
from rlcore.core.errors import UserError
from rlcore.monitor.console import printable
from rlcore.run.folder import MARKER_FILE, RunFolder, runs_under
from rlcore.run.log import METRICS_FILE, read_metrics
from rlcore.studio import address
from rlcore.studio.samples_tab import samples_tab
from rlcore.studio.widgets import REFRESH_SECONDS, problems_shown, set_widget, show_text

_SIGNALS = ("rollout/reward", "actor/teacher_kl")
_USUAL = ("actor/entropy", "rollout/response_len", "actor/loss")
_MOST_POINTS = 2000
Runs = dict[str, Path]  # by name


def runs_page(folder: Path) -> None:
    st.subheader("Runs")
    known = st.session_state.get("known runs", {}) if "runs" in st.session_state else {}
    st.session_state["known runs"] = runs = _runs_in(folder)
    _look_for_new_runs(folder)
    if not runs:
        st.info("There is no run yet. One appears here as soon as it starts in this folder:")
        return show_text(str(folder.absolute()))
    kept = [name for name in st.session_state.get("runs", []) if name in runs]
    set_widget("runs", kept + [name for name in runs if name not in known and name not in kept][:3])
    chosen = {name: runs[name] for name in st.multiselect("Runs to show, the newest first", list(runs), key="runs")}
    if not chosen:
        return None
    views = {"Curves": _curves, "Doctor": _findings, "Samples": samples_tab}
    for tab, view in zip(st.tabs(list(views), **address.one_of("tab", list(views))), views.values(), strict=True):
        if tab.open:
            with tab:
                view(chosen)
    return None


def _runs_in(folder: Path) -> Runs:
    return {
        printable(str(run.relative_to(folder)) if run != folder else run.absolute().name): run
        for run in runs_under(folder)
    }


@st.fragment(run_every=REFRESH_SECONDS)
def _look_for_new_runs(folder: Path) -> None:
    if _runs_in(folder).keys() != st.session_state["known runs"].keys():
        st.rerun()


def _stamp(run: Path) -> list[object]:
    """A key for the caches below, which changes whenever the run's state or metrics do."""
    stamp: list[object] = []
    with suppress(OSError, UserError):
        stamp += [RunFolder(run).state, (run / MARKER_FILE).stat().st_mtime_ns, (run / METRICS_FILE).stat().st_mtime_ns]
    return stamp


@st.cache_resource(max_entries=64, show_spinner=False)
def _metrics(run: Path, stamp: list[object]) -> dict[str, list[tuple[int, float]]]:
    series = defaultdict(list)
    for row in read_metrics(run).rows:
        for name, value in row.items():
            if name != "step" and value is not None:
                series[printable(name)].append((row["step"], value))
    return dict(series)


@st.cache_resource(max_entries=64, show_spinner=False)
def _diagnosis(run: Path, stamp: list[object]) -> Diagnosis:
    return diagnose(run)


@st.fragment(run_every=REFRESH_SECONDS)
def _curves(runs: Runs) -> None:
    metrics = {}
    for name, run in runs.items():
        with problems_shown("A run cannot be read"):
            metrics[name] = _metrics(run, _stamp(run))
    if not (known := sorted({metric for own in metrics.values() for metric in own})):
        st.info("No step has finished yet.")
        return
    held_out = [
        metric for metric in known if metric.startswith("eval/") and metric.split("/")[2:] in (["reward"], ["loss"])
    ]
    usual = [metric for metric in [*_SIGNALS, *held_out[:2], *_USUAL] if metric in known][:4]
    columns: list[Any] = []
    for metric in st.multiselect("Metrics", known, default=usual):
        series = {name: own[metric] for name, own in metrics.items() if metric in own}
        with (columns := columns or list(st.columns(2))).pop(0):
            show_text(metric)
            _chart(series, list(runs))


def _chart(series: dict[str, list[tuple[int, float]]], all_runs: list[str]) -> None:
    points = [
        {"run": name, "step": step, "value": value}
        for name, own in series.items()
        for step, value in own[:: -math.ceil(len(own) / _MOST_POINTS)]
    ]
    legend = {"orient": "top", "title": None, "labelLimit": 400, "columns": 4 if max(map(len, all_runs)) < 20 else 1}
    encoding = {
        "x": {"field": "step", "type": "quantitative", "axis": {"tickMinStep": 1, "format": "d"}},
        "y": {"field": "value", "type": "quantitative", "title": None, "scale": {"zero": False}},
        "color": {
            "field": "run",
            "type": "nominal",
            "scale": {"domain": all_runs, "scheme": "tableau10"},
            "legend": legend,
        },
        "tooltip": [{"field": "run"}, {"field": "step"}, {"field": "value", "format": ".4~g"}],
    }
    st.vega_lite_chart(
        points, {"mark": {"type": "line", "point": len(points) <= 200}, "encoding": encoding}, height=330
    )


@st.fragment(run_every=REFRESH_SECONDS)
def _findings(runs: Runs) -> None:
    for name, run in runs.items():
        with st.container(border=True), problems_shown("No diagnosis"):
            diagnosis = _diagnosis(run, _stamp(run))
            damage = f"\n{diagnosis.damage}" if diagnosis.damage else ""
            show_text(f"{name}: {diagnosis.headline}{damage}")
            (st.warning if diagnosis.findings else st.success)(diagnosis.verdict)
            for finding in diagnosis.findings:
                heading, *details = described(finding)
                st.markdown(f"**{heading}**")
                show_text("\n".join(details))
            if slowest := diagnosis.bottleneck:
                st.markdown(f"**Speed: {slowest.title.lower()}**")
                show_text("\n".join(slowest.details))
