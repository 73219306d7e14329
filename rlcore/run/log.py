"""A run's metrics and samples. Every step appears once, however often the run is resumed or a kill has torn a file."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlcore.chat.marked_text import Decode, are_branch_texts, branch_texts
from rlcore.core.errors import UserError
from rlcore.core.files import partial_name, remove_partials, replace_text, sync, writing
from rlcore.core.trajectory import Group, Sample, Trajectory
from rlcore.monitor.console import StepDisplay, advise, warn
from rlcore.monitor.diagnosis.watch import FAULTS, Watch
from rlcore.monitor.loggers import Loggers
from rlcore.monitor.metrics import Metrics, for_json

METRICS_FILE = "metrics.jsonl"
_SAMPLE_TYPES = {"group": int, "prompt": str, "response": str, "finish_reason": str, "reward": float | int | None}
_SAMPLE_TYPES |= {"prompt_ids": list, "response_ids": list}
Row = dict[str, Any]


@dataclass(frozen=True)
class Lines:
    rows: list[dict[str, Any]] = field(default_factory=list)
    damage: str | None = None  # says which were left out


def read_metrics(run: Path) -> Lines:
    return _read(run / METRICS_FILE, _is_row_of_metrics)


def last_metrics(run: Path, prefix: str = "step") -> dict[str, Any]:
    """The last row with a name that starts with `prefix`, or an empty one. It reads from the file's end."""
    name, length = json.dumps(prefix).removesuffix('"').encode(), 2**16
    with suppress(OSError), (run / METRICS_FILE).open("rb") as file:
        start = size = file.seek(0, os.SEEK_END)
        while start:
            start, length = file.seek(max(0, size - length)), 16 * length
            for line in reversed(file.read().splitlines()):
                with suppress(ValueError):  # the first may be cut, and the last half-written
                    if name in line and isinstance(row := json.loads(line), dict) and _is_row_of_metrics(row):
                        return row
    return {}


def _is_row_of_metrics(row: dict[str, Any]) -> bool:
    return type(row.get("step")) is int and all(isinstance(value, float | int | None) for value in row.values())


def samples_file(run: Path, step: int) -> Path:
    return run / "samples" / f"step_{step}.jsonl"


def sampled_steps(run: Path) -> list[int]:
    names = (file.stem.removeprefix("step_") for file in (run / "samples").glob("step_*.jsonl"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_samples(run: Path, step: int) -> Lines:
    """Without the lists that have an entry for each token, which would take ten times the memory of the text.

    Each row has `prompt_tokens`, `response_tokens` and `has_observations` in their place.
    """

    def is_valid(row: dict[str, Any]) -> bool:
        has_all = all(name in row and isinstance(row[name], kind) for name, kind in _SAMPLE_TYPES.items())
        return has_all and are_branch_texts(row.get("branches", []))

    def slim(row: dict[str, Any]) -> dict[str, Any]:
        counts = {f"{part}_tokens": len(row.pop(f"{part}_ids")) for part in ("prompt", "response")}
        row.pop("response_versions", None)
        return {"has_observations": bool(row.pop("response_mask", None))} | row | counts

    return _read(samples_file(run, step), is_valid, slim)


def _read(file: Path, is_valid: Callable[[Row], bool], to_keep: Callable[[Row], Row] = lambda row: row) -> Lines:
    rows, bad, number, line = [], [], 0, b""
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                if isinstance(row, dict) and is_valid(row):
                    rows.append(to_keep(row))
                elif line.strip():
                    bad.append(number)
    except FileNotFoundError:
        return Lines()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    if not bad:
        return Lines(rows)
    if bad == [number] and not line.rstrip().endswith(b"}"):
        return Lines(rows, f"the last line of {file} is half-written, and is left out")
    return Lines(rows, f"{len(bad)} line(s) of {file} are damaged, and are left out; the first is line {bad[0]}")


MAX_SAVED_SAMPLES = 256


class RunLog:
    def __init__(
        self, run: Path, resumed_at: int, loggers: Loggers, watch: Watch, display: StepDisplay | None = None
    ) -> None:
        """Removes what follows that step. At step 0, a run has nothing to keep."""
        self._run, self._file, last_kept = run, run / METRICS_FILE, resumed_at or -1
        self._loggers, self._watch, self._display = loggers, watch, display
        self.evaluations: dict[int, dict[str, float | None]] = {}  # by step
        self.last_step = -1
        if self._file.exists():
            self._rewrite(kept := [row for row in read_metrics(run).rows if row["step"] <= last_kept])
            for row in kept:  # they have had their warnings
                watch.add(row["step"], row)
        for step in sampled_steps(run):
            if step > last_kept:
                samples_file(run, step).unlink()
        remove_partials(run / "samples")

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        """A second call for the last step adds to its row."""
        row = for_json(metrics)
        if step == self.last_step:
            *earlier, last = read_metrics(self._run).rows
            self._rewrite([*earlier, last | row])
        else:
            with writing(self._file), self._file.open("a") as file:
                file.write(json.dumps({"step": step, **row}) + "\n")
            self._note({"step": step, **row})
        self._loggers.log(step, metrics)
        for finding in self._watch.add(step, row):
            tell = warn if finding.sign in FAULTS else advise
            tell("\n  ".join([finding.heading, *finding.details]))
        if self._display:
            self._display.show(step, metrics)

    def write_samples(self, step: int, groups: Sequence[Group], decode: Decode) -> None:
        """The first groups of a step are a fair selection, since the prompts come shuffled."""
        samples = [
            (group, sample)
            for group in groups[: max(1, MAX_SAVED_SAMPLES // len(groups[0].samples))]
            for sample in group.samples[:MAX_SAVED_SAMPLES]
        ]

        def record_at(index: int) -> dict[str, Any]:  # one at a time: as lists, their ids take 36 bytes each
            return sample_record(*samples[index], decode) | _versions(samples[index][1], step - 1)

        with writing(file := samples_file(self._run, step)):
            file.parent.mkdir(exist_ok=True)
            with (partial := partial_name(file)).open("w") as lines:
                lines.writelines(json.dumps(record_at(index)) + "\n" for index in range(len(samples)))
            partial.replace(file)  # the studio follows live runs, and must not find half a step
        self._loggers.log_samples(step, len(samples), record_at)

    def make_durable(self) -> None:
        """A checkpoint must not outlive the metrics of its steps."""
        if self._file.exists():
            sync(self._file)
        self._loggers.catch_up()

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        with writing(self._file):
            replace_text(self._file, _lines(rows))
        for row in rows:
            self._note(row)

    def _note(self, row: dict[str, Any]) -> None:
        self.last_step = row["step"]
        if evaluation := {name: value for name, value in row.items() if name.startswith("eval/")}:
            self.evaluations[row["step"]] = evaluation


def sample_record(group: Group, sample: Sample, decode: Decode) -> dict[str, Any]:
    tokens, mask = sample.trajectory, sample.trajectory.mask
    # A plain reply's text is all in `response`. Beside an episode it gets `branches` too, so that a group reads alike.
    has_episodes = not all(_is_plain_reply(each.trajectory) for each in group.samples)
    return {
        "group": group.draw,
        "prompt": group.prompt,
        "response": sample.response,
        "prompt_ids": group.prompt_ids.tolist(),
        "response_ids": sample.trajectory.ids.tolist(),
        "finish_reason": sample.trajectory.finish_reason,
        "reward": sample.score.reward if sample.score else None,
        **({"failure": sample.failure} if sample.failure else {}),
        **({} if group.task_set == "data" else {"set": group.task_set}),
        **({} if mask.all() else {"response_mask": mask.astype(int).tolist()}),
        **({"forks": [list(fork) for fork in tokens.forks]} if tokens.forks else {}),
        **({"turn_lengths": list(tokens.turn_sizes)} if len(tokens.turn_sizes) > 1 else {}),
        **({"turn_rewards": list(sample.score.turn_rewards)} if sample.score and sample.score.turn_rewards else {}),
        **({"branches": branch_texts(decode, group.prompt_ids, tokens)} if has_episodes else {}),
    }


def _is_plain_reply(tokens: Trajectory) -> bool:
    return not tokens.forks and len(tokens.turn_sizes) <= 1 and bool(tokens.mask.all())


def _versions(sample: Sample, usual: int) -> dict[str, list[int]]:
    versions = sample.trajectory.versions
    return {"response_versions": versions.tolist()} if ((versions >= 0) & (versions != usual)).any() else {}


def _lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
