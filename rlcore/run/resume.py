"""Choosing the checkpoint that a run starts from, and finding out whether it has finished already."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from rlcore.checkpoints.changes import check_what_stays, checked_changes
from rlcore.checkpoints.saving import CheckpointContents
from rlcore.config.load import load_recipe
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import expanded, read_json, replace_text, writing
from rlcore.formats import hf_folder, peft_adapter
from rlcore.formats.checkpoint import (
    MANIFEST_FILE,
    RECIPE_FILE,
    Checkpoint,
    Hasher,
    hash_here,
    newest_intact,
    open_checkpoint,
)
from rlcore.formats.stored_weights import open_hf_weights
from rlcore.formats.tensor_files import read_headers
from rlcore.monitor.console import advise, warn
from rlcore.run.folder import MARKER_FILE, RunFolder
from rlcore.run.relaunch import Launch


def is_of_a_run(path: str) -> bool:
    """It is a run's folder, or one of its checkpoints."""
    return any((expanded(path) / name).is_file() for name in (MARKER_FILE, MANIFEST_FILE))


def chosen_checkpoint(folder: Path, hash_files: Hasher = hash_here) -> Checkpoint:
    """That checkpoint, or a run folder's newest. Nothing is changed there: the run may be live."""
    if not (folder / MARKER_FILE).is_file():
        if not (folder / MANIFEST_FILE).is_file():
            raise UserError(f"{folder} is neither a run's folder nor one of its checkpoints")
        checkpoint: Checkpoint | None = open_checkpoint(folder, hash_files)
    else:
        checkpoint = newest_intact(
            folder, lambda each, fault: warn(f"{each} is damaged and is skipped: {fault}"), hash_files
        )
    if checkpoint is None:
        raise UserError(f"{folder} has no checkpoint")
    if not checkpoint.roles:
        raise UserError(f"{folder} comes from run.mode=explore, so it holds no model")
    return checkpoint


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None  # None starts from the models
    is_own: bool  # the checkpoint is of this run, whose metrics lead up to it
    changes: list[str]  # that the user has allowed

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(folder: RunFolder, contents: CheckpointContents, hash_files: Hasher) -> Start | None:
    """None if the run is finished."""
    recipe = contents.setup.recipe
    checkpoint, chosen = newest_intact(folder.path, _set_aside, hash_files), recipe.checkpoint.start_from
    last, finished_at = recipe.sft.steps + (recipe.train.steps or 0), folder.finished_at
    before, changes = None, list[str]()
    if checkpoint or (folder.has_results and folder.recipe.exists()):
        before = _saved_recipe(checkpoint.folder / RECIPE_FILE if checkpoint else folder.recipe)
        if chosen and chosen != before.checkpoint.start_from:
            raise UserError(
                f"checkpoint.start_from begins a new run, but {folder.path} already holds one; set another run.dir"
            )
        if before.run.mode != recipe.run.mode:
            raise UserError(f"{folder.path} holds a run of run.mode={before.run.mode}; set another run.dir")
        changes = checked_changes(before, contents, checkpoint, folder.path)
    lacks_its_last_checkpoint = checkpoint and checkpoint.step < last and recipe.checkpoint.enabled
    if finished_at == last and recipe.trains:
        _check_final(folder, contents, can_be_mended=checkpoint is not None)
    if finished_at == last and (folder.final.exists() or not recipe.trains) and not lacks_its_last_checkpoint:
        if changes:
            raise UserError(f"{folder.path} is finished, so the changes would have no effect; raise train.steps")
        return None
    if finished_at and not checkpoint:
        raise UserError(
            f"{folder.path} has finished at step {finished_at}, and has no checkpoint to go on from; set a new run.dir"
        )
    if before and checkpoint:
        check_what_stays(before.checkpoint, recipe, folder.path)
    is_own = checkpoint is not None
    if chosen and not checkpoint:
        with blamed_on("checkpoint.start_from"):
            checkpoint = chosen_checkpoint(Path(chosen), hash_files)
        origin = _saved_recipe(checkpoint.folder / RECIPE_FILE)
        checked_changes(origin, contents, checkpoint, checkpoint.folder, is_branch=True)
    if checkpoint and (reached := max(checkpoint.step, finished_at or 0)) > last:
        where, steps = folder.path if is_own else checkpoint.folder, reached - recipe.sft.steps
        raise UserError(f"{where} is past train.steps={recipe.train.steps}; set it to {steps} or more")
    if checkpoint and checkpoint.step < (finished_at or 0):
        warn(
            f"no checkpoint has step {finished_at}, so the steps after {checkpoint.step} and final/ are computed again"
        )
    if before and before.train.steps != recipe.train.steps and _decays(recipe):
        advise(
            f"the learning rate now decays over train.steps={recipe.train.steps}, so it jumps from the old schedule "
            "to the new one"
        )
    return Start(checkpoint, is_own, changes)


def record_launch(folder: RunFolder, launch: Launch, contents: CheckpointContents) -> None:
    """Before the workers start, so that a run that dies while they load can be started again from its folder."""
    folder.note_launch(launch)
    if not folder.has_results:
        record_start(folder, Start(None, is_own=False, changes=[]), contents.recipe_yaml)


def record_start(folder: RunFolder, start: Start, recipe_yaml: str) -> None:
    """The first change to what a run has left, once nothing can refuse the start any more."""
    folder.mark(finished_at=None)
    with writing(folder.recipe):
        earlier = folder.path / f"recipe_until_step_{start.step}.yaml"
        if start.changes and start.checkpoint:
            replace_text(earlier, (start.checkpoint.folder / RECIPE_FILE).read_text(encoding="utf-8"))
        replace_text(folder.recipe, recipe_yaml)


def _check_final(folder: RunFolder, contents: CheckpointContents, *, can_be_mended: bool) -> None:
    """Sets a damaged final/ aside, so that it is written again. Users edit its small files, and that is no damage."""
    final, source = folder.final, contents.setup.source
    if not final.exists():
        return
    try:
        open_hf_weights(final, source.architecture)
        if source.lora:
            read_headers(final / "adapter" / peft_adapter.WEIGHTS_FILE)
        for name in ["config.json", *(name for name in hf_folder.TOKENIZER_FILES if name.endswith(".json"))]:
            if (source.folder / name).exists() and name not in hf_folder.TEMPLATE_FILES:
                read_json(final / name)
    except UserError as fault:
        if not can_be_mended:
            raise UserError(f"{final} is damaged, and the run has no checkpoint to write it from: {fault}") from None
        _set_aside(final, str(fault), "it is written again")


def _decays(recipe: Recipe) -> bool:
    return {recipe.optim.schedule, recipe.critic.optim.schedule} != {"constant"}


def _set_aside(damaged: Path, fault: str, remedy: str = "an earlier checkpoint is used") -> None:
    aside = damaged.with_name(f"damaged-{damaged.name}-{secrets.token_hex(3)}")
    with writing(aside):
        damaged.rename(aside)
    warn(f"{damaged} is damaged: {fault}. It is set aside as {aside}, and {remedy}")


def _saved_recipe(file: Path) -> Recipe:
    with blamed_on(str(file)):
        return load_recipe(str(file))
