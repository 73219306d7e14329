"""`rlcore doctor`: what a run's folder says about it. Nothing is changed there, and no code of the recipe runs."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from rlcore.config.load import recipe_to_plan
from rlcore.core.errors import UserError, blamed_on
from rlcore.monitor.console import printable, say, warn
from rlcore.monitor.diagnosis.finding import Finding
from rlcore.monitor.diagnosis.learning_signs import PATIENCE
from rlcore.monitor.diagnosis.watch import SIGNS, Watch
from rlcore.run.folder import RunFolder, State
from rlcore.run.log import METRICS_FILE, read_metrics

FORMAT_VERSION = 1  # of --json


@dataclass(frozen=True)
class Diagnosis:
    run: str
    state: State
    step: int  # the last that has metrics
    last_step: int | None  # that the recipe asks for
    findings: list[Finding]
    bottleneck: Finding | None
    damage: str | None

    @property
    def headline(self) -> str:
        total = f" of {self.last_step}" if self.last_step else ""
        return f"{self.state}, at step {self.step}{total}"

    @property
    def verdict(self) -> str:
        if self.findings:
            return f"{len(self.findings)} warning sign(s), the likeliest cause first."
        if self.step < PATIENCE:
            return f"No warning signs. Some need {PATIENCE} steps to show."
        return "No warning signs."


def diagnose(path: str | Path) -> Diagnosis:
    folder = RunFolder.existing(path)
    lines, failure, state = read_metrics(folder.path), folder.failure, folder.state
    if not lines.rows and not failure and state != "running":
        exists = (folder.path / METRICS_FILE).exists()
        cause = lines.damage or f"its {METRICS_FILE} {'is empty' if exists else 'does not exist'}"
        raise UserError(f"{path} has no finished step to diagnose: {cause}")
    if not lines.rows and not folder.recipe.exists():  # its workers have not started
        watch = Watch(recipe_to_plan({"model": {"path": "unknown"}}))
    elif not folder.recipe.is_file():
        raise UserError(f"{path} lacks its {folder.recipe.name}; copy that file from the original run too")
    else:
        with blamed_on(str(folder.recipe)):
            watch = Watch(recipe_to_plan(str(folder.recipe)))
    for row in lines.rows:
        watch.add(row["step"], row)
    if failure and state != "running":
        watch.end_with(failure)
    step, recipe = lines.rows[-1]["step"] if lines.rows else 0, watch.recipe
    last_step = recipe.train.steps and recipe.sft.steps + recipe.train.steps
    return Diagnosis(str(folder.path), state, step, last_step, watch.findings(), watch.bottleneck(), lines.damage)


def described(finding: Finding) -> list[str]:
    """Its heading, and the lines below that."""
    if not finding.follows_from:
        return [finding.heading, *finding.details]
    cause = f"It probably follows from: {SIGNS[finding.follows_from].lower()}."
    return [finding.heading, *finding.evidence.splitlines(), cause]


def doctor(path: str, *, as_json: bool) -> None:
    diagnosis = diagnose(path)
    if diagnosis.damage:
        warn(diagnosis.damage)
    if as_json:
        return say(json.dumps({"format": FORMAT_VERSION, **asdict(diagnosis)}, indent=2))
    blocks = [f"{path}: {diagnosis.headline}\n{diagnosis.verdict}"]
    blocks += [f"{number}. " + "\n   ".join(described(each)) for number, each in enumerate(diagnosis.findings, start=1)]
    if slowest := diagnosis.bottleneck:
        blocks.append("\n   ".join([f"Speed: {slowest.title.lower()}", *slowest.details]))
    if diagnosis.findings and (overrides := diagnosis.findings[0].overrides):
        command = shlex.join(["rlcore", "train", str(Path(path, "recipe.yaml")), *overrides])
        blocks.append(f"To try the first in a new run:\n   {command}")
    say(printable("\n\n".join(blocks)))
