"""From a recipe's name and overrides to plain nested values, through Hydra's compose API.

Three things are done by hand, because Hydra and OmegaConf do not offer them. Overrides are read by the schema's types,
so that text needs no quoting. Users' text is escaped, since OmegaConf reads `${...}` as a reference. And a recipe is
refused if it is small on disk but would be huge once its aliases or references are followed.
"""

import io
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, cast, get_origin

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlcore.config.keys import allows_null, as_typed, entries_along, is_key, leaves, type_of, value_of, without_null
from rlcore.config.schema.learning import ALGORITHM_DEFAULTS
from rlcore.config.structure import defaults_of
from rlcore.config.verl.advice import verl_error
from rlcore.core.errors import UserError, first_line, suggest
from rlcore.core.files import expanded

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
MAX_RECIPE_BYTES = 2**20
MAX_DEPTH = 32
MAX_REPEATED_VALUES = 10_000
_CHARACTERS_PER_VALUE = 100
_REFERENCE = re.compile(r"\$\{(?:oc\.[\w.]+:)?\s*(\.*)([\w.\[\]-]+)")
_PLAINLY_YAML = re.compile(r"""[-+]?(0|[1-9]\d*|\d*\.\d+)([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|[\[{"'].*""")
EXPERIMENT = "experiment"  # the override that names a preset for the whole recipe, and the folder of those
_HYDRA = threading.Lock()  # its state is global

Source = str | dict[str, Any]  # a file, a shipped name, or what a file would hold
Override = str | tuple[str, Any]  # `key=value`, or a key with its value
KeyPath = tuple[str, ...]


class Upload(NamedTuple):
    """A recipe's file that is only in memory. Its `defaults` are looked for as if it lay in the working folder."""

    name: str
    content: bytes


def shipped_recipes(group: str = "") -> list[str]:
    return sorted(file.stem for file in (SHIPPED / group).glob("*.yaml"))


def key_of(override: Override) -> str:
    """Without the + that Hydra's users write before a key that the file lacks."""
    return (override.partition("=")[0] if isinstance(override, str) else override[0]).lstrip("+")


def compose_values(source: Source | Upload, overrides: Sequence[Override], *, resolve: bool = True) -> dict[str, Any]:
    """The recipe's values after its `defaults`, the overrides and interpolation; not yet checked."""
    if isinstance(source, str) and "=" in source and not expanded(source).is_file():
        refuse_verl_keys([source, *overrides])  # verl's commands name no recipe
        if is_key(key_of(source)):
            raise UserError(f"name a recipe before {key_of(source)}=...: a YAML file, or a shipped one such as gsm8k")
    recipe = source.name if isinstance(source, Upload) else source if isinstance(source, str) else "the recipe"
    file = find_recipe(source) if isinstance(source, str) else Path.cwd() / Path(recipe).name
    try:
        if isinstance(source, dict):
            own = OmegaConf.create(source)
        else:
            own = _read(file if isinstance(source, str) else source)
        # Before `defaults` is followed, since that of a verl config names files which are not here.
        refuse_verl_keys([*leaves(OmegaConf.to_container(own)), *overrides])
        # A user's quickstart.yaml that builds on `quickstart` means the shipped one, not itself.
        folders = [SHIPPED, file.parent] if file.stem in (own.get("defaults") or []) else [file.parent, SHIPPED]
        values = _compose(own, folders)
        if OmegaConf.select(own, "eval", default={}) and OmegaConf.select(own, "eval.sets") == {}:
            values.eval.sets = {}  # as for the override; a merge would keep the inherited sets
        _drop_spelled_out_defaults(values)
        for override in overrides:
            _apply(values, override, folders)
        stated = OmegaConf.to_container(values)
        refuse_verl_keys(leaves(stated))  # those from `defaults`, and from overrides that are blocks
        _check_references(stated, recipe)
        return cast(dict[str, Any], OmegaConf.to_container(values, resolve=resolve))
    except OmegaConfBaseException as error:
        raise UserError(f"{recipe}: {error.full_key}: {first_line(error)}; write \\${{ for a literal ${{") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"{mark.name}, line {mark.line + 1}" if mark else recipe
        problem = "it has a tab; indent with spaces" if r"character '\t'" in str(error.problem) else error.problem
        raise UserError(f"{where}: not valid YAML: {problem}") from None
    except MissingConfigException as error:
        missing = str(error.missing_cfg_file)
        advice = suggest(missing.rpartition("/")[2], error.options or shipped_recipes())
        raise UserError(f"{recipe}: defaults names {missing}, which does not exist; {advice}") from None
    except RecursionError:
        raise UserError(f"{recipe}: its values, references or defaults are nested too deeply") from None
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"{recipe}: {first_line(error)}") from None


def refuse_verl_keys(settings: Iterable[Override]) -> None:
    """Answers them all at once, so that porting a script does not take a run for each key."""
    values = {key_of(each): each.partition("=")[2] if isinstance(each, str) else as_typed(each[1]) for each in settings}
    if error := verl_error({key: value for key, value in values.items() if not is_key(key)}):
        raise error


def _drop_spelled_out_defaults(values: DictConfig) -> None:
    """A saved recipe states its algorithm's defaults. Left in, they would turn `algorithm.name=dapo` into GRPO."""
    keys = {key for own in ALGORITHM_DEFAULTS.values() for key, _ in leaves(own)}
    stated = dict(leaves(OmegaConf.to_container(values)))
    if keys <= set(stated):
        defaults = defaults_of(str(stated.get("algorithm.name")))
        for key in keys:
            if stated[key] == value_of(defaults, key):
                block, _, name = key.rpartition(".")
                del OmegaConf.select(values, block)[name]


def find_recipe(recipe: str) -> Path:
    file = expanded(recipe)
    if file.is_file():
        return file.absolute()
    if recipe in shipped_recipes():
        return SHIPPED / f"{recipe}.yaml"
    known = shipped_recipes()
    if file.suffix in (".yaml", ".yml"):  # a file is meant, so the list of shipped recipes would not help
        known += [str(each) for each in file.parent.glob("*.y*ml")]
        nearest = "".join(f"; did you mean {name}?" for name in get_close_matches(str(file), known, n=1))
        raise UserError(f"{recipe}: there is no such file{nearest}")
    raise UserError(f"{recipe} is neither a file nor a shipped recipe; {suggest(recipe, known)}")


def _read(file: Path | Upload) -> DictConfig:
    text = _text_of(file)
    values = OmegaConf.load(text)
    if not isinstance(values, DictConfig):
        raise UserError(f"{text.name} must hold keys and values, such as `model: {{path: ...}}`")
    return values


def _text_of(file: Path | Upload) -> io.StringIO:
    """Once its size is checked. It has the file's name, which YAML's errors quote."""
    name, size = (file.name, len(file.content)) if isinstance(file, Upload) else (str(file), file.stat().st_size)
    if size > MAX_RECIPE_BYTES:
        raise UserError(f"{name} is larger than 1 MiB, so it is not a recipe")
    try:
        text = io.StringIO((file.content if isinstance(file, Upload) else file.read_bytes()).decode())
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    _check_spaces(text.getvalue(), name)
    _check_yaml(text.getvalue(), name)
    text.name = name
    return text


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
                        own = OmegaConf.load(_text_of(file))
                        _check_defaults(OmegaConf.to_container(own), [file.parent, *folders], seen)


def _compose(primary: DictConfig, folders: list[Path]) -> DictConfig:
    if "defaults" not in primary:
        return primary
    if not OmegaConf.is_list(primary.defaults):  # Hydra's message would name the stand-in below
        raise ValueError("defaults must be a list, such as `defaults: [gsm8k]`")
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
    hint = type_of(key)
    presets = _presets(key, folders)
    if presets and isinstance(given, str) and not given.startswith("{"):
        if given not in presets:
            raise UserError(
                f"{key}={given} names no preset (for a path or a Hub name, set {key}.path instead); "
                f"{suggest(given, presets)}"
            )
        values.merge_with(_compose(OmegaConf.create({"defaults": [{key: given}]}), folders))
    else:
        _set(values, key, parse_value(key, given, hint) if isinstance(override, str) else escape(given))


def _set(values: DictConfig, key: str, value: Any) -> None:
    OmegaConf.update(values, key, value, merge=isinstance(value, dict | DictConfig) and len(value) > 0)
    if value is not None and (alternative := entries_along(key)[-1].declared.clears):
        OmegaConf.update(values, alternative, None)


def _presets(group: str, folders: list[Path]) -> dict[str, Path]:
    return {file.stem: file for folder in reversed(folders) for file in sorted((folder / group).glob("*.yaml"))}


def _experiment(name: str, folders: list[Path]) -> Any:
    """A user's own lie beside the recipe or in the working folder, and come before the shipped ones."""
    folders = [*(folder for folder in folders if folder != SHIPPED), Path.cwd(), SHIPPED]
    if name not in (presets := _presets(EXPERIMENT, folders)):
        raise UserError(f"{EXPERIMENT}={name} names no file {EXPERIMENT}/{name}.yaml; {suggest(name, presets)}")
    return OmegaConf.to_container(_compose(_read(presets[name]), folders))


def parse_value(key: str, text: str, hint: Any, *, references: bool = False) -> Any:
    """Text settings take the value as typed, so `=`, commas and braces need no quoting. The rest is YAML.

    With `references`, a `${...}` means what it does in a file. Otherwise it is literal text.
    """
    written = text if references else escape(text)
    if without_null(hint) is str:
        return None if text == "null" and allows_null(hint) else written
    if hint is Any and not _PLAINLY_YAML.fullmatch(text):
        return written
    _check_yaml(text, key)
    try:
        value = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([f"value={written}"])))["value"]
    except yaml.YAMLError:
        if hint is Any:
            return written
        example = "; write a list as [a, b], with quotes around text" if get_origin(without_null(hint)) is list else ""
        raise UserError(f"{key}={text} is not a valid value{example}") from None
    return written if isinstance(value, str) and "${" in value and not references else value


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested values, with each string changed."""
    if isinstance(value, dict):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape(value: Any) -> Any:
    """A copy whose strings OmegaConf takes literally."""
    return with_texts(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text)))  # it refuses subclasses of str


def unescape(value: Any) -> Any:
    return with_texts(value, lambda text: re.sub(r"(\\*)\1\\\$\{", r"\1${", text))


def _check_spaces(text: str, name: str) -> None:
    """Text that was copied from a web page has no-break spaces, which YAML takes for letters. A value may hold them."""
    as_meant = text.replace("\xa0", " ")
    scalars: Iterator[Any] = (event for event in _events(as_meant) if isinstance(event, yaml.ScalarEvent))
    blanked = list(text)
    for event in scalars if as_meant != text else ():
        start, end = event.start_mark.index, event.end_mark.index
        blanked[start:end] = as_meant[start:end]
    if stray := re.search(r"(?m)^[^#\n]*\xa0", "".join(blanked)):
        line = text.count("\n", 0, stray.start()) + 1
        raise UserError(
            f"{name}, line {line}: it has a no-break space (U+00A0); use an ordinary space, or quote the value that "
            "holds it"
        )


def _check_yaml(text: str, name: str) -> None:
    """Refuses deep nesting and runaway aliases. It reads only the parser's events, so no value is built."""
    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor: its values, and its depth
    opened: list[list[Any]] = []  # each with its anchor, the values before it, and the deepest level in it
    values = repeated = 0
    for event in _events(text):
        where, depth = f"{name}, line {event.start_mark.line + 1}", len(opened)
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise UserError(f"{where}: the alias *{event.anchor} stands inside what it repeats")
            size, levels = sizes.get(event.anchor, (1, 0))
            values, repeated, depth = values + size, repeated + size, depth + levels
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, values, depth := depth + 1])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            sizes[anchor] = values - before, depth - len(opened)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _size_of(event.value), 0
            values += _size_of(event.value)
        if opened:
            opened[-1][2] = max(opened[-1][2], depth)
        if depth > MAX_DEPTH:
            raise UserError(f"{where}: the values are nested more than {MAX_DEPTH} deep")
        if repeated > MAX_REPEATED_VALUES:
            raise UserError(f"{where}: the aliases repeat more than {MAX_REPEATED_VALUES:,} values")


def _check_references(recipe: Any, name: str) -> None:
    """Refuses runaway ${...} references. `recipe` holds plain values, in which they are not resolved yet."""
    nodes: dict[KeyPath, Any] = dict(_nodes(recipe, ()))
    sizes: dict[KeyPath, int] = {}

    def repeated_by(path: KeyPath) -> int:
        value = nodes[path]
        references = _REFERENCE.findall(value) if isinstance(value, str) else []
        targets = [(*path[: -len(dots)], *re.findall(r"[\w-]+", key)) for dots, key in references]
        return sum(size(target) for target in targets if target in nodes)

    def size(path: KeyPath) -> int:
        if path not in sizes:
            sizes[path] = 1  # OmegaConf reports a circle
            children = sum(size((*path, key)) for key, _ in _children(nodes[path]))
            sizes[path] = _size_of(nodes[path]) + children + repeated_by(path)
        return sizes[path]

    if sum(map(repeated_by, nodes)) > MAX_REPEATED_VALUES:
        raise UserError(f"{name}: the ${{...}} references repeat more than {MAX_REPEATED_VALUES:,} values")


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, yaml.SafeLoader)
    except yaml.YAMLError:  # whoever loads the text reports it
        return


def _size_of(value: Any) -> int:
    return 1 + len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 1


def _children(value: Any) -> list[tuple[str, Any]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(str(key), item) for key, item in pairs]


def _nodes(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    for key, item in _children(value):
        yield from _nodes(item, (*path, key))
