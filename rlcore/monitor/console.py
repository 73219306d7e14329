"""What the user sees: a progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.console
from rich.progress import BarColumn, Progress, TextColumn

from rlcore.monitor.metrics import Metrics


def say(text: str) -> None:
    # Rich redirects the streams while a bar shows, and passes their text through as it is.
    print(text, flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


class StepDisplay:
    def __init__(self, steps: int, bar: Progress) -> None:
        self._steps, self._bar = steps, bar
        self._task = bar.add_task("", total=steps, status="starting")
        self._first_step: tuple[int, float] | None = None

    def show(self, step: int, metrics: Metrics) -> None:
        if "rollout/reward" in metrics:
            left = timedelta(seconds=round(self._seconds_per_step(step, metrics) * (self._steps - step)))
            status = f"reward {metrics['rollout/reward']:.3f}  {metrics['time/step']:.1f} s/step  {left} left"
            self._bar.update(self._task, completed=step, status=status)
            if self._bar.disable:
                say(f"step {step}/{self._steps}  {status}")
        for name in [
            key.split("/")[1] for key in metrics if key.startswith("eval/") and key.split("/")[2:] == ["reward"]
        ]:
            accuracy = metrics.get(f"eval/{name}/accuracy")
            result = f"reward {metrics[f'eval/{name}/reward']:.3f}" if accuracy is None else f"accuracy {accuracy:.1%}"
            say(f"step {step}/{self._steps}  eval {name}: {result}")

    def _seconds_per_step(self, step: int, metrics: Metrics) -> float:
        """The mean since the first step, which is slower than the rest. It includes evaluations."""
        if self._first_step is None:
            self._first_step = (step, time.monotonic())
            return metrics["time/step"]
        first, then = self._first_step
        return (time.monotonic() - then) / (step - first)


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
