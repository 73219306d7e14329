"""What the user sees: messages, tables, and a progress bar on a terminal or plain lines elsewhere."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import rich.box
import rich.console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rlcore.monitor.metrics import Metrics

_HEADLINES = {"accuracy": ".1%", "reward": ".3f", "loss": ".3f"}  # an evaluation shows the first that it has
_STEP_HEADLINES = (
    {"rollout/reward": "reward", "actor/teacher_kl": "teacher KL"},
    {"actor/loss": "loss"},
    {"rollout/response_len": "reply tokens"},
)
Results = dict[str, dict[str, Any]]  # the `models` of results.json
_Metrics = dict[str, float | None]
_COUNTS = ("reward_failures", "unscored_at_limit", "left_out")
_EVAL_COLUMNS = {
    "problems": ("problems", ",.0f"),
    "accuracy": ("accuracy (95%)", ".1%"),
    "partial_accuracy": ("partial", ".1%"),
    "format_accuracy": ("format", ".1%"),
    "pass@1": ("pass@1", ".1%"),
    "pass@k": ("pass@k", ".1%"),
    "reward": ("reward (95%)", ".3f"),
    "no_eos_ratio": ("cut off", ".0%"),
    "reward_failures": ("failed", ",.0f"),
    "unscored_at_limit": ("at a limit", ",.0f"),
    "left_out": ("left out", ",.0f"),
    "loss": ("loss", ".4f"),
    "preference_accuracy": ("preference", ".1%"),
}
_pass_warning_on: Callable[[str], None] | None = None
_gives_advice = True


def say(text: str) -> None:
    # Rich redirects the streams while a bar shows, and passes their text through as it is.
    print(f"{text}\n", end="", flush=True)  # in one write, as a logger's thread may print too


def warn(text: str) -> None:
    if _pass_warning_on:
        _pass_warning_on(text)
    else:
        print(f"warning: {text}", file=sys.stderr, flush=True)


def advise(text: str) -> None:
    """A warning about what the user has chosen: the settings, the data or the model. Nothing has broken."""
    if _gives_advice:
        warn(text)


@contextmanager
def without_advice() -> Iterator[None]:
    """For a run whose sizes and random model rlcore has chosen. Advice on those would mislead the user."""
    global _gives_advice
    before, _gives_advice = _gives_advice, False
    try:
        yield
    finally:
        _gives_advice = before


def send_warnings_to(function: Callable[[str], None]) -> None:
    """For the rest of the life of a process that has no console of its own."""
    global _pass_warning_on
    _pass_warning_on = function


def printable(text: str) -> str:
    """Escapes control characters, so that text from the data cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def print_rows(headers: list[str], rows: list[list[str]]) -> None:
    """A table, without the columns that are empty."""
    filled = [at for at in range(len(headers)) if any(row[at] for row in rows)]
    table = Table(*(headers[at] for at in filled), box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(printable(row[at])) for at in filled))
    rich.console.Console(width=400).print(table)  # cells that are cut to a terminal's width are of no use


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the work done since its last call. Without a terminal, each tenth gets a line."""
    console = rich.console.Console()
    bar = Progress(console=console, disable=not console.is_interactive)
    task, done = bar.add_task(label, total=total), 0

    def advance(work: int) -> None:
        nonlocal done
        if bar.disable and (tenths := 10 * (done + work) // total) > 10 * done // total:
            say(f"{label}  {10 * tenths}% done")
        done += work
        bar.advance(task, work)

    with nullcontext() if bar.disable else bar:
        yield advance


class StepDisplay:
    def __init__(self, steps: int, bar: Progress) -> None:
        self._steps, self._bar = steps, bar
        self._task = bar.add_task("", total=steps, status="starting")
        self._first_step: tuple[int, float] | None = None

    def show(self, step: int, metrics: Metrics) -> None:
        if "time/step" in metrics:
            left = timedelta(seconds=round(self._seconds_per_step(step, metrics) * (self._steps - step)))
            status = _step_headline(metrics) + _failures(metrics, "rollout")
            status += f"  {metrics['time/step']:.1f} s/step  {left} left"
            self._bar.update(self._task, completed=step, status=status)
            if self._bar.disable:
                say(f"step {step}/{self._steps}  {status}")
        for name in dict.fromkeys(key.split("/")[1] for key in metrics if key.startswith("eval/")):
            for headline, form in _HEADLINES.items():
                if (value := metrics.get(f"eval/{name}/{headline}")) is not None:
                    score = f"{headline} {value:{form}}"
                    if (k := _largest_k(metrics, f"eval/{name}/")) > 1:
                        score += "".join(f"  pass@{n} {metrics[f'eval/{name}/pass@{n}']:.1%}" for n in (1, k))
                    score += _failures(metrics, f"eval/{name}")
                    say(f"step {step}/{self._steps}  eval {name}: {score}")
                    break

    def _seconds_per_step(self, step: int, metrics: Metrics) -> float:
        """The mean since the first step, which is slower than the rest. It includes evaluations."""
        if self._first_step is None:
            self._first_step = (step, time.monotonic())
            return metrics["time/step"]
        first, then = self._first_step
        return (time.monotonic() - then) / (step - first)


def _step_headline(metrics: Metrics) -> str:
    """The reward and the KL from the teacher. A step that has neither, as in SFT, shows the next best figure."""
    for names in _STEP_HEADLINES:
        if shown := [f"{label} {metrics[name]:.3f}" for name, label in names.items() if name in metrics]:
            return "  ".join(shown)
    return "no samples"


def _failures(metrics: Metrics, prefix: str) -> str:
    """What a reader must know beside a score, such as " (3 failed, incomplete)"."""
    counts = {"failed": "reward_failures", "at a limit": "unscored_at_limit"}
    notes = [f"{count:.0f} {label}" for label, name in counts.items() if (count := metrics.get(f"{prefix}/{name}"))]
    if metrics.get(f"{prefix}/incomplete"):
        notes.append("incomplete")
    return f" ({', '.join(notes)})" if notes else ""


@contextmanager
def step_display(steps: int) -> Iterator[StepDisplay]:
    console = rich.console.Console()
    columns = (TextColumn("step {task.completed}/{task.total}"), BarColumn(), TextColumn("{task.fields[status]}"))
    bar = Progress(*columns, console=console, disable=not console.is_interactive, refresh_per_second=1)
    if bar.disable:
        yield StepDisplay(steps, bar)
    else:
        with bar:
            yield StepDisplay(steps, bar)


def print_table(results: Results) -> None:
    """The table of `rlcore eval`: each set's models side by side."""
    lines: dict[str, list[tuple[str, _Metrics]]] = {}
    for model, own in results.items():
        for name, result in own["sets"].items():
            lines.setdefault(name, []).append((model, result["metrics"]))
            for source, metrics in result["sources"].items():
                lines.setdefault(f"{name}: {source}", []).append((model, metrics))
    rows = [
        [
            f"{name} (incomplete)" if metrics.get("incomplete") else name,
            model,
            *(_cell(metrics, key) for key in _EVAL_COLUMNS),
        ]
        for name, own in lines.items()
        for model, metrics in own
    ]
    print_rows(["set", "model", *(header for header, _ in _EVAL_COLUMNS.values())], rows)
    if any(metrics.get("incomplete") for own in lines.values() for _, metrics in own):
        say("An incomplete result lacks the samples that were left out, so it cannot be compared with another.")
    if any("pass@1" in metrics and "accuracy" not in metrics for own in lines.values() for _, metrics in own):
        say("Where the reward has no part named accuracy, a sample passes if it reaches reward.pass_score.")


def _largest_k(names: Iterable[str], prefix: str = "") -> int:
    """The largest k among the metrics `pass@k`, or 0."""
    return max(
        (int(found[1]) for name in names if (found := re.fullmatch(rf"{re.escape(prefix)}pass@(\d+)", name))), default=0
    )


def _cell(metrics: _Metrics, key: str) -> str:
    form = _EVAL_COLUMNS[key][1]
    k = _largest_k(metrics)
    if key == "pass@k":
        return f"{metrics[f'pass@{k}']:{form}} @{k}" if k > 1 else ""
    if key == "pass@1" and k == 1 and "accuracy" in metrics:  # it would only repeat the accuracy
        return ""
    value, low, high = (metrics.get(name) for name in (key, f"{key}_low", f"{key}_high"))
    if value is None or (key in _COUNTS and not value):
        return ""
    return f"{value:{form}}" + ("" if low is None or high is None else f" ({low:{form}} to {high:{form}})")
