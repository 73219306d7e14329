"""The table that `rlcore eval` prints: each set's models side by side."""

from typing import Any

from rlcore.monitor.console import print_rows, say

Results = dict[str, dict[str, Any]]  # the `models` of results.json
_Metrics = dict[str, float | None]
_COUNTS = ("reward_failures", "unscored_at_limit", "left_out")
_COLUMNS = {
    "problems": ("problems", ",.0f"),
    "accuracy": ("accuracy (95%)", ".1%"),
    "partial_accuracy": ("partial", ".1%"),
    "format_accuracy": ("format", ".1%"),
    "pass": ("pass@k", ".1%"),
    "reward": ("reward (95%)", ".3f"),
    "no_eos_ratio": ("cut off", ".0%"),
    "reward_failures": ("failed", ",.0f"),
    "unscored_at_limit": ("at a limit", ",.0f"),
    "left_out": ("left out", ",.0f"),
    "loss": ("loss", ".4f"),
    "preference_accuracy": ("preference", ".1%"),
}


def print_table(results: Results) -> None:
    lines: dict[str, list[tuple[str, _Metrics]]] = {}
    for model, own in results.items():
        for name, result in own["sets"].items():
            lines.setdefault(name, []).append((model, result["metrics"]))
            for source, metrics in result["sources"].items():
                lines.setdefault(f"{name}: {source}", []).append((model, metrics))
    rows = [
        [name + " (incomplete)" * bool(metrics.get("incomplete")), model, *(_cell(metrics, key) for key in _COLUMNS)]
        for name, own in lines.items()
        for model, metrics in own
    ]
    print_rows(["set", "model", *(header for header, _ in _COLUMNS.values())], rows)
    if any(metrics.get("incomplete") for own in lines.values() for _, metrics in own):
        say("An incomplete result lacks the samples that were left out, so it cannot be compared with another.")
    if any("pass@1" in metrics and "accuracy" not in metrics for own in lines.values() for _, metrics in own):
        say("Where the reward has no part named accuracy, a sample passes if it reaches reward.pass_score.")


def _cell(metrics: _Metrics, key: str) -> str:
    form = _COLUMNS[key][1]
    if key == "pass":  # the largest k; pass@1 is the accuracy, if there is one
        k = max((int(name[5:]) for name in metrics if name.startswith("pass@")), default=0)
        return f"{metrics[f'pass@{k}']:{form}} @{k}" if k > ("accuracy" in metrics) else ""
    value, low, high = (metrics.get(name) for name in (key, f"{key}_low", f"{key}_high"))
    if value is None or (key in _COUNTS and not value):
        return ""
    return f"{value:{form}}" + ("" if low is None or high is None else f" ({low:{form}} to {high:{form}})")
