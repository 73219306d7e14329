"""The Curves tab: a chart for each chosen metric, and one legend for all."""

from html import escape
from pathlib import Path
from typing import Any

import streamlit as st

from rlcore.run.log import METRICS_FILE
from rlcore.studio import address, chosen_runs
from rlcore.studio.chosen_runs import colour_of, is_dashed
from rlcore.studio.curves import Drawing, curve_of, drawing_of
from rlcore.studio.history import history_of
from rlcore.studio.recipes_tab import distinctions
from rlcore.studio.run_status import Stamp, held_out_scores, stamp_of, training_scores
from rlcore.studio.widgets import REFRESH_SECONDS, problems_shown, show_text

_USUAL = ("actor/entropy", "rollout/response_len", "actor/loss", "actor/grad_norm")
_WINDOWS = (1, 5, 20, 100, 500)
_MOST_DOTS = 200  # in a chart; beyond that, only a value between two gaps gets one
_STYLE = """
.legend {display: flex; flex-wrap: wrap; gap: 0.1rem 2rem; font-size: 0.875rem}
.legend i {display: inline-block; width: 1.2rem; margin-right: 0.4rem; vertical-align: middle}
.legend small {opacity: 0.7; margin-left: 0.4rem}
#vg-tooltip-element table tr td.key {max-width: none; text-align: left; white-space: nowrap}
"""


@st.fragment(run_every=REFRESH_SECONDS)
def curves_tab(runs: dict[str, Path]) -> None:
    metrics: dict[str, list[str]] = {}  # of each run that can be read
    for name, run in runs.items():
        with problems_shown("A run cannot be read"):
            metrics[name] = list(history_of(run).columns)
    if not (known := {metric for own in metrics.values() for metric in own}):
        st.info("No step has finished yet.")
        return
    offered = sorted(known - {f"{metric}_{end}" for metric in known for end in ("low", "high")})
    which, smooth, since, until = st.columns([7, 1.6, 1.2, 1.2])
    shown = which.multiselect("Metrics", offered, **address.some_of("metric", offered, _usual(list(metrics.values()))))
    smoothing = smooth.selectbox(
        "Smoothing",
        _WINDOWS,
        format_func=lambda steps: f"{steps} steps" if steps > 1 else "none",
        **address.one_of("smoothing", _WINDOWS),
    )
    with since:
        first = _step("From step", "first", "from")
    with until:
        last = _step("To step", "last", "to")
    colours = {name: colour for name, colour in chosen_runs.chosen().items() if name in metrics}
    _legend(colours, distinctions(runs))
    sources = tuple((str(runs[name]), stamp_of(runs[name] / METRICS_FILE)) for name in colours)
    columns: list[Any] = []
    for metric in shown:
        with (columns := columns or list(st.columns(2))).pop(0), problems_shown("A run cannot be read"):
            show_text(metric)
            if drawing := _drawing(sources, metric, smoothing, first, last):
                st.vega_lite_chart(spec=_chart(drawing, colours), height=290)
            else:
                st.caption("No run has a value in these steps.")


def _usual(metrics_of_runs: list[list[str]]) -> list[str]:
    training = [name for own in metrics_of_runs for name in training_scores(own)]
    held_out = sorted({name for own in metrics_of_runs for name in held_out_scores(own)})
    others = [name for name in _USUAL if any(name in own for own in metrics_of_runs)]
    return list(dict.fromkeys([*training, *held_out[:2], *others]))[:4]


def _step(label: str, placeholder: str, name: str) -> int | None:
    """Streamlit's field for numbers cannot be emptied once it has begun with one."""
    text = st.text_input(label, placeholder=placeholder, **address.typed(name)).strip().replace(",", "")
    if text.isdecimal() and len(text) < 16:
        return int(text)
    if text:
        st.caption(":red[Not a step]")
    return None


@st.cache_resource(max_entries=64, show_spinner=False)
def _drawing(
    runs: tuple[tuple[str, Stamp], ...], metric: str, smoothing: int, first: int | None, last: int | None
) -> Drawing | None:
    curves = [curve_of(history_of(Path(run)), metric, smoothing).loc[first:last] for run, _ in runs]
    return drawing_of(dict(enumerate(curves)))


def _legend(colours: dict[str, int], notes: dict[str, str]) -> None:
    """It also gives each line of the hover's table its run's colour. The first line there is the step."""
    entries, style = [], _STYLE
    for line, (name, number) in enumerate(colours.items(), start=2):
        stroke = f"4px {'dotted' if is_dashed(number) else 'solid'} {colour_of(number)}"
        note = f"<small>{escape(notes[name])}</small>" if notes.get(name) else ""
        entries.append(f'<span><i style="border-top: {stroke}"></i>{escape(name)}{note}</span>')
        style += f"#vg-tooltip-element tr:nth-child({line}) td.key {{border-left: {stroke}; padding-left: 6px}}"
    st.html(f"<style>{style}</style>")
    st.html(f'<div class="legend">{"".join(entries)}</div>')


def _title(run: str) -> str:
    """In the hover's table. Without the space, Vega moves a run named `10` to the top, and hides one named `step`."""
    return run.replace("\\", "\\\\") + " "


def _chart(drawing: Drawing, colours: dict[str, int]) -> dict[str, Any]:
    """In Vega-Lite. The data has each run's position in `colours`, and never its name."""

    def by_run(styles: list[Any]) -> dict[str, Any]:
        scale = {"domain": list(range(len(styles))), "range": styles}
        return {"field": "run", "type": "nominal", "scale": scale, "legend": None}

    def y(field: str) -> dict[str, Any]:
        return {
            "field": field,
            "type": "quantitative",
            "title": None,
            "scale": {"zero": False},
            "axis": {"format": ".6~g"},
        }

    def layer(data: str, mark: dict[str, Any], encoding: dict[str, Any], only: str = "true") -> dict[str, Any]:
        return {"data": {"name": data}, "transform": [{"filter": only}], "mark": mark, "encoding": encoding}

    axis = {"tickMinStep": 1, "tickCount": 8, "titlePadding": 2, "labelPadding": 6, "format": ",d", "grid": False}
    x = {
        "field": "step",
        "type": "quantitative",
        "title": "step",
        "axis": axis,
        "scale": {"nice": False, "zero": False},
    }
    marks = {"x": x, "color": by_run(list(map(colour_of, colours.values()))), "detail": {"field": "part"}}
    dashes = by_run([[4, 3] if is_dashed(number) else [1, 0] for number in colours.values()])
    line, interval = marks | {"y": y("value")}, marks | {"y": y("low"), "y2": {"field": "high"}}
    dotted, has_interval = "true" if len(drawing.points) <= _MOST_DOTS else "datum.alone", "isValid(datum.low)"
    told = [{"field": f"run{position}", "title": _title(name)} for position, name in enumerate(colours)]
    spans = {"x": x | {"field": "start"}, "x2": {"field": "end"}, "tooltip": [{"field": "step", "format": ",d"}, *told]}
    pointer = {"type": "point", "on": "pointerover", "clear": "pointerout", "fields": ["step"]}
    cursor = {"x": x, "opacity": {"condition": {"param": "pointer", "empty": False, "value": 1}, "value": 0}}
    return {
        "datasets": {"points": drawing.points, "unsmoothed": drawing.unsmoothed, "hover": drawing.hover},
        "layer": [
            layer("points", {"type": "area", "opacity": 0.25 / max(2, len(colours)) ** 0.5}, interval, has_interval),
            layer("points", {"type": "rule", "opacity": 0.6}, interval, f"{has_interval} && datum.alone"),
            layer("unsmoothed", {"type": "line", "opacity": 0.2, "strokeWidth": 1}, line),
            layer("points", {"type": "line", "strokeWidth": 1.5, "strokeJoin": "round"}, line | {"strokeDash": dashes}),
            layer("points", {"type": "circle", "opacity": 1, "size": 22}, line, dotted),
            layer("hover", {"type": "rule", "color": "gray", "aria": False}, cursor),
            layer("hover", {"type": "rect", "opacity": 0, "aria": False}, spans)
            | {"params": [{"name": "pointer", "select": pointer}]},
        ],
    }
