"""What a resume may change. A run whose model, algorithm or data differ from its checkpoint's is another experiment.

Each recipe key declares whether it is free to change. What a recipe only names, such as rows, weights and code, is
compared by the fingerprints that the checkpoint has stored.
"""

import math
from pathlib import Path

from rlcore.checkpoints.saving import CheckpointContents
from rlcore.config.keys import as_typed, entries_along, fixed_changes, guarded_changes
from rlcore.config.schema import Recipe
from rlcore.config.schema.running import CheckpointConfig
from rlcore.core.errors import UserError
from rlcore.core.function_objects import Pickled
from rlcore.core.roles import ROLES
from rlcore.formats.checkpoint import Checkpoint
from rlcore.monitor.console import say, warn

CONFIG = ".config"  # after a model's block, the key of its config.json among the fingerprints
_CONTENTS = {"data": "rows or tokens", "sft": "rows or tokens", "buffer": "groups", "eval": "rows, tokens or scores"}
# The keys that name the weights on which a checkpoint's state builds.
_BLOCKS = [spec.block or "model" for spec in ROLES.values() if spec.optimizer]
_MODELS = tuple(f"{block}.{name}" for block in _BLOCKS for name in ("path", "revision", "config_overrides"))
_IF_MEANT = "To resume with these changes, add run.allow_changes=true. To start from the beginning, set a new run.dir."


def checked_changes(
    before: Recipe, contents: CheckpointContents, checkpoint: Checkpoint | None, where: Path, *, is_branch: bool = False
) -> list[str]:
    """A branch is a new experiment, so it may change anything but the models, which its checkpoint builds on."""
    recipe = contents.setup.recipe
    changes = guarded_changes(before, recipe)
    if checkpoint:
        edits = []
        for key in sorted(contents.fingerprints.keys() & checkpoint.fingerprints.keys()):  # a mere move is no change
            place = (f"{key}:", f"{key.removesuffix('.path')}.revision:")
            moved = "; ".join(line for line in changes if line.startswith(place))
            changes = [line for line in changes if not line.startswith(place)]
            if checkpoint.fingerprints[key] != contents.fingerprints[key]:
                edits.append(_described(key, moved, contents.users_functions))
        changes += edits
        lacking = [f"it has no {role}" for role in contents.roles_at(checkpoint.step) if role not in checkpoint.roles]
        if misfits := fixed_changes(before, recipe) + lacking:
            remedy = f"To begin a new run from its weights alone, set model.path={checkpoint.folder} and a new run.dir."
            raise UserError(_listed(f"{checkpoint.folder} does not fit this recipe:", misfits, remedy))
    is_meant = is_branch and not any(line.startswith(_MODELS) for line in changes)
    if changes and not (recipe.run.allow_changes or is_meant):
        raise UserError(
            _listed(f"this recipe changes the model, the algorithm or the data of {where}:", changes, _IF_MEANT)
        )
    if changes and is_meant:
        say(_listed(f"branch  from {where}, with these changes:", changes))
    elif changes:
        warn(_listed(f"{where} resumes with these changes:", changes))
    return changes


def _described(key: str, moved: str, users_functions: dict[str, str]) -> str:
    """A fingerprint's change. `moved` is the change of its key, if there is one."""
    if isinstance(reference := users_functions.get(key), Pickled):
        return moved or f"{key}: {reference} has other code, or uses a value, a function or a file that has changed"
    if reference:
        return moved or f"{key}: {reference}, or a file that it imports, has been edited"
    if key.endswith(CONFIG):
        return f"{key.removesuffix(CONFIG)}.path: its config.json has other values"
    is_model = entries_along(key)[-1].declared.names == "model"
    contents = "weights" if is_model else _CONTENTS.get(key.partition(".")[0], "contents")
    return f"{moved or f'{key}: the same path'}, which gives other {contents}"


def _listed(heading: str, lines: list[str], *ending: str) -> str:
    return "\n".join([heading, *(f"  {line}" for line in lines), *ending])


def check_what_stays(before: CheckpointConfig, recipe: Recipe, run: Path) -> None:
    """One forgotten override must not cost the checkpoints that the run has kept."""
    now, lines = recipe.checkpoint, []
    if (now.keep or math.inf) < (before.keep or math.inf):
        lines.append(f"checkpoint.keep: {as_typed(before.keep)} -> {now.keep}")
    if before.best and (before.best, before.best_mode) != (now.best, now.best_mode):
        lines.append(f"checkpoint.best: {before.best} ({before.best_mode}) -> {as_typed(now.best)} ({now.best_mode})")
    if lines and not recipe.run.allow_changes:
        raise UserError(_listed(f"this recipe would delete checkpoints that {run} has kept:", lines, _IF_MEANT))
