"""What the Python API returns."""

from dataclasses import dataclass, field
from pathlib import Path

from rlcore.monitor.diagnosis.finding import Finding


@dataclass(frozen=True)
class TrainResult:
    """A run, as its folder has it. `evaluate` takes it as a target."""

    run_dir: Path
    """The run's folder."""
    finished: bool
    """False if a time limit has stopped it; the same call then continues it."""
    step: int
    """The last finished step."""
    model: Path | None
    """The trained Hugging Face folder, once the run is finished."""
    findings: tuple[Finding, ...]
    """The doctor's warning signs, the likeliest cause first."""
    metrics: dict[int, dict[str, float | None]] = field(repr=False)
    """By step; 0 is the evaluation before training."""

    def series(self, name: str) -> dict[int, float]:
        """One metric by step, for the steps that have it."""
        values = {step: row.get(name) for step, row in self.metrics.items()}
        return {step: value for step, value in values.items() if value is not None}


@dataclass(frozen=True)
class SetScore:
    """One model on one set."""

    model: str
    """Its label, such as `start`, `step_100` or `final`."""
    set: str
    """The set's name."""
    metrics: dict[str, float | None]
    """Such as `reward`, `accuracy` and `pass@1`."""
    sources: dict[str, dict[str, float | None]]
    """The same for each `data_source`, if there are several."""


@dataclass(frozen=True)
class EvalResult:
    """The scores of each model on each set."""

    output_dir: Path
    """It holds `results.json` and the samples."""
    scores: tuple[SetScore, ...]
    """In the order of the models."""

    def score(self, set: str | None = None, model: str | None = None) -> SetScore:
        """That of one set and model. Where there is only one of either, it need not be named."""
        found = [each for each in self.scores if set in (None, each.set) and model in (None, each.model)]
        if len(found) != 1:
            known = "; ".join(f"set={each.set!r}, model={each.model!r}" for each in self.scores)
            raise LookupError(f"{len(found)} scores match; name one of: {known}")
        return found[0]
