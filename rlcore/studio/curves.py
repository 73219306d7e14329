"""From the runs' values of one metric to what a chart draws, and what it tells on hover."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

BUCKETS = 300  # about one for every two pixels


@dataclass(frozen=True)
class Drawing:
    points: pd.DataFrame  # run, part, step, value, alone, low, high: each part of a line lies between two gaps
    unsmoothed: pd.DataFrame  # likewise; empty without smoothing
    hover: pd.DataFrame  # step, and the span from start to end that stands for it; then a text for each run


def curve_of(history: pd.DataFrame, metric: str, smoothing: int = 1) -> pd.DataFrame:
    """By step: `value`, NaN where it is missing, and `drawn`, the mean of the last `smoothing` steps.

    An evaluation is only missing at a step that has evaluated. It is never smoothed, and has its interval.
    """
    if is_evaluation := metric.startswith("eval/") or metric == "time/eval":
        evaluations = history[[name for name in history if name.startswith("eval/")]]
        history = history[evaluations.notna().any(axis="columns").to_numpy()]
    incomplete = "/".join([*metric.split("/")[:2], "incomplete"])
    names = {"value": metric, "low": f"{metric}_low", "high": f"{metric}_high", "incomplete": incomplete}
    curve = history.reindex(columns=list(names.values())).set_axis(list(names), axis="columns")
    curve = curve.where(np.isfinite(curve))
    is_missing = curve["value"].isna()
    follows_a_hole = np.diff(curve.index, prepend=curve.index[:1]) > (np.inf if is_evaluation else 1)
    means = curve["value"].rolling(smoothing, min_periods=1).mean().mask(is_missing)
    drawn = means if smoothing > 1 and not is_evaluation else curve["value"]
    return curve.assign(drawn=drawn, part=(is_missing | follows_a_hole).cumsum())


def drawing_of(curves: dict[int, pd.DataFrame]) -> Drawing | None:
    """`curves` are by any number that stands for a run. None if they have no value."""
    known = {run: own for run, curve in curves.items() if len(own := curve.dropna(subset="value"))}
    if not known:
        return None
    first, last = min(own.index[0] for own in known.values()), max(own.index[-1] for own in known.values())
    width = (last - first) // BUCKETS + 1  # steps in a bucket
    points = pd.concat([_thinned(own, "drawn", width).assign(run=run) for run, own in known.items()])
    raw = [_thinned(own, "value", width).assign(run=run) for run, own in known.items() if _is_smoothed(own)]
    steps = _steps_to_tell(list(known.values()), width)
    edges = np.concatenate([steps[:1], (steps[1:] + steps[:-1]) / 2, steps[-1:]])
    if len(steps) == 1:
        edges = edges + np.array([-0.5, 0.5])
    texts = {f"run{run}": _texts(curve, steps) for run, curve in curves.items()}
    hover = pd.DataFrame({"step": steps, "start": edges[:-1], "end": edges[1:]} | texts)
    return Drawing(points, pd.concat(raw) if raw else points[:0], hover)


def _is_smoothed(curve: pd.DataFrame) -> bool:
    return not curve["drawn"].equals(curve["value"])


def _thinned(curve: pd.DataFrame, column: str, width: int) -> pd.DataFrame:
    """The lowest and the highest point of each bucket, so no spike is lost, and the points beside each gap."""
    values, parts = curve[column], curve["part"]
    buckets = values.groupby(curve.index // width)
    ends = curve.index[~parts.duplicated() | ~parts.duplicated(keep="last")]
    ends = ends if len(ends) <= 2 * BUCKETS else ends[[0, -1]]  # more gaps than could be seen
    kept = curve.loc[np.unique(np.concatenate([buckets.idxmin(), buckets.idxmax(), ends]))]
    points = kept[["part", "low", "high"]].assign(value=kept[column], alone=~kept["part"].duplicated(keep=False))
    return points.reset_index()


def _steps_to_tell(curves: list[pd.DataFrame], width: int) -> np.ndarray:
    """One step of each bucket: that at which some run is furthest from its usual value there, as at a spike."""
    values = pd.concat([curve["value"] for curve in curves], axis="columns").sort_index()
    buckets = values.index // width
    distance = (values - values.groupby(buckets).transform("median")).abs().max(axis="columns")
    return np.unique(np.concatenate([distance.groupby(buckets).idxmax(), values.index[[0, -1]]]))


def _texts(curve: pd.DataFrame, steps: np.ndarray) -> list[str]:
    def text(value: float, drawn: float, low: float, high: float, incomplete: float) -> str:
        if np.isnan(value):
            return "no value"
        notes = [f"{low:.3g} to {high:.3g}"] * bool(np.isfinite(low + high)) + ["incomplete"] * bool(incomplete > 0)
        notes += [f"smoothed {drawn:.4g}"] * is_smoothed
        return f"{value:.5g} ({', '.join(notes)})" if notes else f"{value:.5g}"

    is_smoothed = _is_smoothed(curve)
    return [text(*row) for row in curve.reindex(steps)[["value", "drawn", "low", "high", "incomplete"]].to_numpy()]
