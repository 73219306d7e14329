"""Looking for what a recipe names outside itself: models, rows, functions, a template, a checkpoint and a store.

This happens at every keystroke. So it reads only this machine's files, imports none of the user's, and writes nothing.
"""

import symtable
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from omegaconf import OmegaConf

from rlcore.algorithms.estimators import ESTIMATORS
from rlcore.algorithms.filters import FILTERS
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.buffer.replay import PRIORITIES
from rlcore.config.compose import SHIPPED, shipped_recipes
from rlcore.config.keys import Setting, entries_along, walk
from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import RewardPartConfig
from rlcore.config.sets import COMMAND, SetSpec, generated_sets
from rlcore.config.setting import Builtins
from rlcore.core.errors import UserError, blamed_on, first_line, suggest
from rlcore.core.files import expanded, read_json
from rlcore.core.urls import Url
from rlcore.formats import hf_folder
from rlcore.formats.checkpoint import MANIFEST_FILE
from rlcore.formats.database import sqlite_file
from rlcore.formats.tokenizer import read_chat_template
from rlcore.rewards.builtin import BUILTIN_REWARDS
from rlcore.run.folder import MARKER_FILE
from rlcore.studio.row_sets import row_sets
from rlcore.workflows.builtin import WORKFLOWS
from rlcore.workflows.command import Command

_REGISTRIES: dict[Builtins | None, Iterable[str]] = {
    "reward": BUILTIN_REWARDS,
    "workflow": WORKFLOWS,
    "advantage": ESTIMATORS,
    "filter": FILTERS,
    "loss": POLICY_LOSSES,
    "priority": PRIORITIES,
}
Check = Callable[[], str | None]  # raises UserError for a mistake, and returns a doubt if it cannot tell


def registry_of(key: str) -> list[str]:
    """The built-in functions that a key can name. It can also name the user's."""
    return list(_REGISTRIES.get(entries_along(key)[-1].declared.builtins, ()))


@cache
def model_presets() -> list[str]:
    return [OmegaConf.load(SHIPPED / "model" / f"{name}.yaml").path for name in shipped_recipes("model")]


def look_up(recipe: Recipe) -> tuple[dict[str, str], dict[str, str]]:
    """The errors and the doubts, each by its key."""
    errors, doubts = dict[str, str](), dict[str, str]()

    @contextmanager
    def noting_errors(key: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            errors.setdefault(key, str(error))
        except (OSError, ValueError) as error:  # such as a name that is too long for the file system
            errors.setdefault(key, f"{key} cannot be looked up: {first_line(error)}")

    for key, check in _checks(recipe):
        with noting_errors(key):
            if doubt := check():
                doubts[key] = doubt
    for rows in row_sets(recipe):
        with noting_errors(rows.path_key):
            if doubt := rows.why_not_read():
                doubts[rows.path_key] = doubt
            else:
                errors |= rows.missing_columns(rows.first_rows())
    return errors, doubts


def _checks(recipe: Recipe) -> Iterator[tuple[str, Check]]:
    for setting in walk(recipe):
        key, value, entry, block = setting
        if isinstance(block, RewardPartConfig) and entry.name == "name":
            value = value or key.split(".")[-2]  # a part without a function names the built-in itself
        match entry.declared.names if value else None:
            case "model":
                yield key, partial(_model, setting)
            case "code":
                for name in (
                    value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
                ):
                    yield key, partial(_function, key, name)
            case "template":
                yield key, partial(_template, value)
            case "folder":
                yield key, partial(_checkpoint, key, value)
            case "store" if recipe.reads_store:  # the other modes make it
                yield key, partial(_store, value)
    for spec in generated_sets(recipe):
        if spec.workflow.name in WORKFLOWS:
            key = f"{spec.key}.workflow" if spec.data.workflow.args else spec.workflow_key
            yield f"{key}.args", partial(_workflow_args, f"{key}.args", spec)


def _model(setting: Setting) -> str | None:
    key, path, _, block = setting
    if not hf_folder.is_hub_name(path):
        with blamed_on(key):
            folder = hf_folder.fetch_config(path, block.revision)
            if not (folder / hf_folder.ADAPTER_CONFIG_FILE).is_file():  # an adapter has its base's config
                read_json(folder / "config.json")
        return None
    try:
        is_known = path in model_presets() or isinstance(try_to_load_from_cache(path, "config.json"), str)
    except HFValidationError:
        raise UserError(f"{key}={path} is neither a folder nor a name on Hugging Face, such as Qwen/Qwen3-8B") from None
    return None if is_known else "There is no such folder here, so this is taken as a name on Hugging Face."


def _function(key: str, name: str) -> str | None:
    source, _, function = name.rpartition(":")
    if not source:
        if name in (builtins := registry_of(key)):
            return None
        if builtins:
            raise UserError(f"{key}={name} is neither built in nor file.py:function; {suggest(name, builtins)}")
        raise UserError(f"{key}={name} must be file.py:function or package.module:function")
    file = expanded(source) if source.endswith(".py") else _file_of_module(key, source)
    if not file:
        return f"The studio cannot read the module {source} without importing it."
    if not file.is_file():
        raise UserError(f"{key}: there is no file {source}")
    code = file.read_text(encoding="utf-8-sig", errors="replace")
    try:
        defined = [each.get_name() for each in symtable.symtable(code, source, "exec").get_symbols() if each.is_local()]
    except SyntaxError as error:
        raise UserError(f"{key}: {source}, line {error.lineno}, is not valid Python: {error.msg}") from None
    if function in defined:
        return None
    if any(sign in code for sign in ("import *", "__getattr__", "global ", "globals()")):
        return f"Only running {source} would show whether it has {function}."
    raise UserError(f"{key}: {source} has no function {function!r}" + f"; {suggest(function, defined)}" * bool(defined))


def _file_of_module(key: str, module: str) -> Path | None:
    """None if it is not plain Python. Only the top package is searched for: finding a submodule imports its parents."""
    top, *inner = module.split(".")
    if not (spec := PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top)):
        raise UserError(f"{key}: there is no module {top}, neither installed nor in the working folder")
    places = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / "__init__.py", place.with_suffix(".py"))]
    files += [] if inner else [Path(spec.origin or "")]
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


def _template(text: str) -> None:
    read_chat_template(text)


def _checkpoint(key: str, path: str) -> None:
    if not any((expanded(path) / name).is_file() for name in (MARKER_FILE, MANIFEST_FILE)):
        raise UserError(f"{key}={path} is neither a run's folder nor one of its checkpoints")


def _store(place: str) -> str | None:
    file = sqlite_file(place) if isinstance(place, Url) else expanded(place)
    if not file:
        return "The studio does not connect to this database."
    return None if file.is_file() else "There is no such file yet. A run with run.mode=explore has to make it."


def _workflow_args(key: str, spec: SetSpec) -> None:
    name, args = spec.workflow.name, spec.workflow.args
    with blamed_on(key):
        WORKFLOWS[name].check(name, args)
        if name == COMMAND:
            Command.of(**args)
