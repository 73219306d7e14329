"""From a recipe's name and overrides to plain nested values, through Hydra's compose API."""

import re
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
from rlcore.config.keys import allows_null, type_of, without_null
from rlcore.config.text import escape
from rlcore.core.errors import UserError, first_line, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAX_RECIPE_BYTES = 2**20
_RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}  # an override of one replaces the other
_PLAINLY_YAML = re.compile(r"""[-+]?(0|[1-9]\d*|\d*\.\d+)([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|[\[{"'].*""")


def shipped_recipes() -> list[str]:
    return sorted(file.stem for file in SHIPPED.glob("*.yaml"))


def compose_values(name: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    """The recipe's values after its `defaults`, the overrides and interpolation; not yet checked. None is no file."""
    file, recipe = _find(name) if name else SHIPPED / "none", name or "the overrides"
    try:
        own = _read(file) if name else OmegaConf.create()
        # A user's quickstart.yaml that builds on `quickstart` means the shipped one, not itself.
        folders = [SHIPPED, file.parent] if file.stem in (own.get("defaults") or []) else [file.parent, SHIPPED]
        values = _compose(own, folders)
        if OmegaConf.select(own, "eval", default={}) and OmegaConf.select(own, "eval.sets") == {}:
            values.eval.sets = {}  # as for the override; a merge would keep the inherited sets
        drop_spelled_out_defaults(values)
        for override in overrides:
            _apply(values, override, folders)
        return cast(dict[str, Any], OmegaConf.to_container(values, resolve=True))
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
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"{recipe}: {first_line(error)}") from None


def _find(recipe: str) -> Path:
    file = Path(recipe).expanduser()
    if file.is_file():
        return file.absolute()
    if recipe in shipped_recipes():
        return SHIPPED / f"{recipe}.yaml"
    raise UserError(f"{recipe} is neither a file nor a shipped recipe; {suggest(recipe, shipped_recipes())}")


def _read(file: Path) -> DictConfig:
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{file} is larger than 1 MiB, so it is not a recipe")
    try:
        values = OmegaConf.load(file)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(values, DictConfig):
        raise UserError(f"{file} must hold keys and values, such as `model: {{path: ...}}`")
    return values


def _compose(primary: DictConfig, folders: list[Path]) -> DictConfig:
    # Going through the store lets a recipe have any file name; Hydra itself opens only *.yaml.
    search = {"hydra": {"searchpath": [escape(f"file://{folder}") for folder in folders]}}
    ConfigStore.instance().store(name="rlcore_recipe", node=OmegaConf.merge(primary, search))
    with initialize(version_base="1.3", config_path=None), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*_self_")  # the file's own values come last, as users expect
        values = compose("rlcore_recipe")
    OmegaConf.set_struct(values, False)
    return values


def _apply(values: DictConfig, override: str, folders: list[Path]) -> None:
    key, equals, text = override.partition("=")
    key = key.lstrip("+")  # Hydra users write + before a key that the file lacks
    if not equals or not key:
        raise UserError(f"{override!r} is not an override; write key=value, without spaces around the =")
    hint = type_of(key.split("."))
    presets = sorted({file.stem for folder in folders for file in (folder / key).glob("*.yaml")})
    if presets and not text.startswith("{"):
        if text not in presets:
            raise UserError(f"{override} names no preset (for any other, set {key}.path); {suggest(text, presets)}")
        values.merge_with(_compose(OmegaConf.create({"defaults": [{key: text}]}), folders))
    else:
        value = _parse(key, text, hint)
        OmegaConf.update(values, key, value, merge=isinstance(value, DictConfig) and len(value) > 0)
        if key in _RIVALS and value is not None:
            OmegaConf.update(values, _RIVALS[key], None)


def _parse(key: str, text: str, hint: Any) -> Any:
    """Text settings take the value as typed, so `=`, commas and braces need no quoting. The rest is YAML."""
    if without_null(hint) is str:
        return None if text == "null" and allows_null(hint) else escape(text)
    if hint is Any and not _PLAINLY_YAML.fullmatch(text):
        return escape(text)
    try:
        value = OmegaConf.from_dotlist([f"value={escape(text)}"]).value
    except yaml.YAMLError:
        if hint is Any:
            return escape(text)
        example = "; write a list as [a, b], with quotes around text" if get_origin(without_null(hint)) is list else ""
        raise UserError(f"{key}={text} is not a valid value{example}") from None
    return escape(text) if isinstance(value, str) and "${" in value else value
