"""What a logger is, and what it is made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rlcore.monitor.metrics import Metrics

SampleRecord = dict[str, Any]  # a line of samples/step_N.jsonl


@dataclass(frozen=True)
class RunInfo:
    """A user's logger gets those of these that it names."""

    run_dir: Path
    run_id: str  # the same after a resume
    recipe: dict[str, Any]
    resumed_at: int  # 0 for a new run


class Logger(Protocol):
    """It may also have `log_samples(step, samples)` and `close()`."""

    def log(self, step: int, metrics: Metrics) -> None: ...
