"""From a recipe's name and overrides to plain nested values, through Hydra's compose API."""

import re
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast, get_origin

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlcore.config.defaults import drop_spelled_out_defaults
from rlcore.config.keys import allows_null, leaves, type_of, without_null
from rlcore.config.limits import check_references, check_yaml
from rlcore.config.text import escape
from rlcore.core.errors import UserError, first_line, suggest
from rlcore.core.files import expanded

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAX_RECIPE_BYTES = 2**20
_RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}  # an override of one replaces the other
_PLAINLY_YAML = re.compile(r"""[-+]?(0|[1-9]\d*|\d*\.\d+)([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|[\[{"'].*""")
EXPERIMENT = "experiment"  # the override that names a preset for the whole recipe, and the folder of those
_HYDRA = threading.Lock()  # its state is global

Source = str | dict[str, Any]  # a file, a shipped name, or what a file would hold
Override = str | tuple[str, Any]  # `key=value`, or a key with its value


def shipped_recipes(group: str = "") -> list[str]:
    return sorted(file.stem for file in (SHIPPED / group).glob("*.yaml"))


def key_of(override: Override) -> str:
    """Hydra users write + before a key that the file lacks."""
    return (override.partition("=")[0] if isinstance(override, str) else override[0]).lstrip("+")


def compose_values(source: Source, overrides: Sequence[Override], *, resolve: bool = True) -> dict[str, Any]:
    """The recipe's values after its `defaults`, the overrides and interpolation; not yet checked."""
    file, recipe = (_find(source), source) if isinstance(source, str) else (Path.cwd() / ".none", "the recipe")
    try:
        own = _read(file) if isinstance(source, str) else OmegaConf.create(source)
        # A user's quickstart.yaml that builds on `quickstart` means the shipped one, not itself.
        folders = [SHIPPED, file.parent] if file.stem in (own.get("defaults") or []) else [file.parent, SHIPPED]
        values = _compose(own, folders)
        if OmegaConf.select(own, "eval", default={}) and OmegaConf.select(own, "eval.sets") == {}:
            values.eval.sets = {}  # as for the override; a merge would keep the inherited sets
        drop_spelled_out_defaults(values)
        for override in overrides:
            _apply(values, override, folders)
        check_references(OmegaConf.to_container(values), recipe)
        return cast(dict[str, Any], OmegaConf.to_container(values, resolve=resolve))
    except OmegaConfBaseException as error:
        raise UserError(f"{recipe}: {error.full_key}: {first_line(error)}; write \\${{ for a literal ${{") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"{mark.name}, line {mark.line + 1}" if mark else recipe
        raise UserError(f"{where}: not valid YAML: {error.problem}") from None
    except MissingConfigException as error:
        missing = str(error.missing_cfg_file)
        advice = suggest(missing.rpartition("/")[2], error.options or shipped_recipes())
        raise UserError(f"{recipe}: defaults names {missing}, which does not exist; {advice}") from None
    except RecursionError:
        raise UserError(f"{recipe}: its values, references or defaults are nested too deeply") from None
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"{recipe}: {first_line(error)}") from None


def _find(recipe: str) -> Path:
    file = expanded(recipe)
    if file.is_file():
        return file.absolute()
    if recipe in shipped_recipes():
        return SHIPPED / f"{recipe}.yaml"
    raise UserError(f"{recipe} is neither a file nor a shipped recipe; {suggest(recipe, shipped_recipes())}")


def _read(file: Path) -> DictConfig:
    _check_size(file)
    values = OmegaConf.load(file)
    if not isinstance(values, DictConfig):
        raise UserError(f"{file} must hold keys and values, such as `model: {{path: ...}}`")
    return values


def _check_size(file: Path) -> None:
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{file} is larger than 1 MiB, so it is not a recipe")
    try:
        check_yaml(file.read_text(encoding="utf-8"), str(file))
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _check_defaults(values: Any, folders: list[Path], seen: set[Path]) -> None:
    """Hydra opens the files that `defaults` names by itself, so they are checked first."""
    entries = values.get("defaults") if isinstance(values, dict) else None
    for entry in entries if isinstance(entries, list) else ():
        for group, options in entry.items() if isinstance(entry, dict) else [("", entry)]:
            for option in options if isinstance(options, list) else [options]:
                name = re.sub(r"(override|optional) +|@[^/]*|\.yaml$", "", f"{group}/{option}").lstrip("/")
                for file in {folder / f"{name}.yaml" for folder in folders} - seen:
                    if file.is_file() and not file.is_relative_to(SHIPPED):
                        seen.add(file)
                        _check_size(file)
                        _check_defaults(OmegaConf.to_container(OmegaConf.load(file)), [file.parent, *folders], seen)


def _compose(primary: DictConfig, folders: list[Path]) -> DictConfig:
    if "defaults" not in primary:
        return primary
    _check_defaults(OmegaConf.to_container(primary), folders, set())
    # Going through the store lets a recipe have any file name; Hydra itself opens only *.yaml.
    search = {"hydra": {"searchpath": [escape(f"file://{folder}") for folder in folders]}}
    with _HYDRA, initialize(version_base="1.3", config_path=None), warnings.catch_warnings():
        ConfigStore.instance().store(name="rlcore_recipe", node=OmegaConf.merge(primary, search))
        warnings.filterwarnings("ignore", message=".*_self_")  # the file's own values come last, as users expect
        values = compose("rlcore_recipe")
    OmegaConf.set_struct(values, False)
    return values


def _apply(values: DictConfig, override: Override, folders: list[Path]) -> None:
    key = key_of(override)
    if isinstance(override, str) and ("=" not in override or not key):
        raise UserError(f"{override!r} is not an override; write key=value, without spaces around the =")
    given = override.partition("=")[2] if isinstance(override, str) else override[1]
    if key == EXPERIMENT:
        for name, value in leaves(_experiment(str(given), folders)):
            _set(values, name, value)
        return
    hint = type_of(key.split("."))
    presets = _presets(key, folders)
    if presets and isinstance(given, str) and not given.startswith("{"):
        if given not in presets:
            raise UserError(f"{key}={given} names no preset (for any other, set {key}.path); {suggest(given, presets)}")
        values.merge_with(_compose(OmegaConf.create({"defaults": [{key: given}]}), folders))
    else:
        _set(values, key, parse_value(key, given, hint) if isinstance(override, str) else escape(given))


def _set(values: DictConfig, key: str, value: Any) -> None:
    OmegaConf.update(values, key, value, merge=isinstance(value, dict | DictConfig) and len(value) > 0)
    if key in _RIVALS and value is not None:
        OmegaConf.update(values, _RIVALS[key], None)


def _presets(group: str, folders: list[Path]) -> dict[str, Path]:
    return {file.stem: file for folder in reversed(folders) for file in sorted((folder / group).glob("*.yaml"))}


def _experiment(name: str, folders: list[Path]) -> Any:
    """A user's own lie beside the recipe or in the working folder, and come before the shipped ones."""
    folders = [*(folder for folder in folders if folder != SHIPPED), Path.cwd(), SHIPPED]
    if name not in (presets := _presets(EXPERIMENT, folders)):
        raise UserError(f"{EXPERIMENT}={name} names no file {EXPERIMENT}/{name}.yaml; {suggest(name, presets)}")
    return OmegaConf.to_container(_compose(_read(presets[name]), folders))


def parse_value(key: str, text: str, hint: Any) -> Any:
    """Text settings take the value as typed, so `=`, commas and braces need no quoting. The rest is YAML."""
    if without_null(hint) is str:
        return None if text == "null" and allows_null(hint) else escape(text)
    if hint is Any and not _PLAINLY_YAML.fullmatch(text):
        return escape(text)
    check_yaml(text, key)
    try:
        value = OmegaConf.from_dotlist([f"value={escape(text)}"]).value
    except yaml.YAMLError:
        if hint is Any:
            return escape(text)
        example = "; write a list as [a, b], with quotes around text" if get_origin(without_null(hint)) is list else ""
        raise UserError(f"{key}={text} is not a valid value{example}") from None
    return escape(text) if isinstance(value, str) and "${" in value else value
