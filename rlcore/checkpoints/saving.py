"""What a checkpoint holds, when a run saves one, how it is committed, and which ones stay.

The ranks write their tensors into a folder with a temporary name (`rlcore/trainer/state.py`). The controller adds the
rest, and then renames the folder. That rename is the commit, so a rank that outlives the controller changes nothing.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rlcore.buffer.records import write_groups
from rlcore.cluster.worker import WorkerSetup
from rlcore.config.schema.running import CheckpointConfig
from rlcore.core.errors import UserError, suggest
from rlcore.core.files import commit_folder, partial_name, remove_folder, writing
from rlcore.core.roles import ROLES, Role
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.families.slice_map import SliceMap
from rlcore.formats import checkpoint
from rlcore.formats.checkpoint import RECIPE_FILE, Checkpoint, folder_of, write_manifest
from rlcore.formats.lora_weights import describe_adapter
from rlcore.formats.torch_dist import DataFile, write_index
from rlcore.formats.unused_files import LinkedUnusedFiles
from rlcore.monitor.console import say, warn
from rlcore.monitor.metrics import comparable, evaluation_of
from rlcore.rollout.source import State
from rlcore.weights.saver import SHARD_BYTES, write_origin, write_small_files


@dataclass(frozen=True)
class CheckpointContents:
    """All that a run's checkpoints hold besides the ranks' tensors."""

    setup: WorkerSetup
    recipe_yaml: str
    fingerprints: dict[str, str]  # of what the recipe only names, by its key
    users_functions: dict[str, str]  # for messages: the references to those that shape training, by their key
    _unused: LinkedUnusedFiles = field(default_factory=LinkedUnusedFiles)

    def roles_at(self, step: int) -> list[Role]:
        """Those whose state the starting models cannot give. After a warm-up, that is the reference too."""
        saved = [role for role, spec in ROLES.items() if spec.optimizer]
        if 0 < self.setup.recipe.sft.steps <= step:
            saved.append("reference")
        return [role for role in self.setup.sources if role in saved and self.setup.trains]

    def complete(self, folder: Path, progress: State, files: Mapping[Role, list[DataFile]]) -> None:
        """Add all that the ranks do not write."""
        checksums: dict[Path, str] = {}
        for role, own in files.items():
            source = self.setup.sources[role]
            slice_map = source.lora.slice_map if source.lora else SliceMap.of(source.architecture)
            write_index(folder_of(role, folder), own, slice_map)
            checksums |= {folder_of(role, folder) / file.name: file.sha256 for file in own}
        if "policy" in files:
            checksums |= self._describe_policy(folder, progress["step"])
        (folder / RECIPE_FILE).write_text(self.recipe_yaml, encoding="utf-8")
        write_manifest(Checkpoint(folder, write_groups(progress, folder), self.fingerprints, sorted(files)), checksums)

    def _describe_policy(self, folder: Path, step: int) -> dict[Path, str]:
        """Returns the checksums that are known already."""
        source, dtype, path = self.setup.source, self.setup.dtype, self.setup.recipe.model.path
        if source.lora:  # the base has the unused tensors
            unused, further = {}, describe_adapter(source.lora, path, self.fingerprints["model.path"])
        else:
            unused = self._unused.add_to(folder, folder.with_name(f"step_{step}"), source.weights, SHARD_BYTES)
            further = {}
        write_origin(source, dtype, folder, unused, **further)
        write_small_files(source, dtype, folder)
        return {folder / name: checksum for name, checksum in unused.items()}


class Log(Protocol):
    """What checkpoints need of the run's metrics."""

    evaluations: dict[int, dict[str, float | None]]  # by step

    def make_durable(self) -> None: ...


@dataclass(frozen=True)
class _Pending:
    folder: Path
    progress: State
    began: float
    is_interim: bool


@dataclass
class Checkpoints:
    config: CheckpointConfig
    run: Path
    ranks: Sequence[WorkerGroup]  # of the trained models
    contents: CheckpointContents
    log: Log
    _pending: _Pending | None = None

    def __post_init__(self) -> None:
        self._saved_at = self._step_began = time.monotonic()

    def save_if_due(self, progress: State) -> None:
        """Call it after each step."""
        step, now = progress["step"], time.monotonic()
        is_best = step in self.log.evaluations and self._best_of([*self._steps(), step]) == step
        # The next step will take about as long as this one, and a kill at its end would cost that too.
        at_risk = now - self._saved_at + now - self._step_began
        if is_best or (self.config.every > 0 and step % self.config.every == 0):
            self.begin(progress)
        elif 0 < 60 * self.config.every_minutes < at_risk:
            self.begin(progress, is_interim=True)
        self._step_began = time.monotonic()

    def begin(self, progress: State, *, is_interim: bool = False) -> None:
        """With `checkpoint.overlap`, the ranks go on writing until `commit`."""
        self.commit()
        step = progress["step"]
        if not self.config.enabled or not step:
            return
        if saved := checkpoint.by_step(self.run).get(step):  # if the clock has saved it, now there is a better reason
            with writing(saved):
                (saved / checkpoint.INTERIM_FILE).unlink(missing_ok=True)
            return self.prune()
        self._saved_at = time.monotonic()
        folder = partial_name(self.run / checkpoint.FOLDER / "saving")
        self._pending = _Pending(folder, progress, self._saved_at, is_interim)
        with writing(self._pending.folder.with_name(f"step_{step}")):
            self._pending.folder.mkdir(parents=True)
        arguments = self._pending.folder, self.contents.roles_at(step), self.config.overlap
        for call in [ranks.call_all(Worker.begin_saving, *arguments) for ranks in self.ranks]:
            call.result()
        if not self.config.overlap:
            self.commit()

    def commit_if_written(self) -> None:
        if self._pending and all(all(ranks.call_all(Worker.is_saved).result()) for ranks in self.ranks):
            self.commit()

    def commit(self) -> None:
        """Waits for every rank. Old checkpoints go only when the new one stands."""
        pending, self._pending = self._pending, None
        if not pending:
            return
        step = pending.progress["step"]
        folder = pending.folder.with_name(f"step_{step}")
        with writing(folder):
            self.contents.complete(pending.folder, pending.progress, self._written())
            if pending.is_interim:
                (pending.folder / checkpoint.INTERIM_FILE).touch()
            self.log.make_durable()
            commit_folder(pending.folder, folder)
        say(f"saved   {folder} in {time.monotonic() - pending.began:.1f} s")
        self.prune()

    def prune(self) -> None:
        folders = checkpoint.by_step(self.run)
        best, link = self._best_of(list(folders)), self.run / "best"
        if not best and self.config.best and link.is_symlink():  # until a complete evaluation can take its place
            best = next((step for step, folder in folders.items() if folder.resolve() == link.resolve()), None)
        with writing(link):
            if best:
                (new := partial_name(link)).symlink_to(folders[best].relative_to(self.run))
                new.replace(link)
            elif link.is_symlink():
                link.unlink()
        # The clock's checkpoints do not count towards `keep`, so they push out none that the recipe has asked for.
        asked_for = [step for step, folder in folders.items() if not (folder / checkpoint.INTERIM_FILE).exists()]
        kept = {best, max(folders, default=None), *asked_for[-(self.config.keep or len(folders)) :]}
        kept |= {step for step, folder in folders.items() if (folder / checkpoint.KEEP_FILE).exists()}
        for step in (step for step in folders if step not in kept):
            remove_folder(folders[step])

    def newest(self) -> Path | None:
        return next(reversed(checkpoint.by_step(self.run).values()), None)

    def check_best_metric(self, step: int) -> None:
        """Its name can only be checked against an evaluation. A run that has trained is not ended for it."""
        metric, known = self.config.best, self.log.evaluations.get(step)
        if metric and known and metric not in known and not known.get(f"{evaluation_of(metric)}/incomplete"):
            message = f"checkpoint.best={metric} is not among the evaluation's metrics; {suggest(metric, known)}"
            if not step:
                raise UserError(message)
            warn(message)

    def _written(self) -> dict[Role, list[DataFile]]:
        files: dict[Role, list[DataFile]] = {}
        for answer in [answer for ranks in self.ranks for answer in ranks.call_all(Worker.end_saving).result()]:
            if isinstance(answer, OSError):
                raise answer
            for role, file in answer.items():
                files.setdefault(role, []).append(file)
        return files

    def _steps(self) -> list[int]:
        return [*checkpoint.by_step(self.run), *([self._pending.progress["step"]] if self._pending else [])]

    def _best_of(self, steps: list[int]) -> int | None:
        """Of equals, the first."""
        metric, mode = self.config.best or "", self.config.best_mode
        sign = -1 if mode == "min" or (mode == "auto" and metric.endswith("/loss")) else 1
        values = {step: comparable(self.log.evaluations.get(step, {}), metric) for step in steps}
        scores = {step: sign * value for step, value in values.items() if value is not None}
        return max(scores, key=scores.__getitem__, default=None)
