"""Finding and checking a Hugging Face model folder, without loading its weights."""

import json
import sys
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open

from rlcore.core.errors import UserError, first_line
from rlcore.families.architecture import EMBEDDING, Architecture

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
_TIED_HEAD = "lm_head.weight"


def resolve_path(path: str) -> str:
    """The form of a model's path that means the same from any working folder. A hub name stays as it is."""
    folder = Path(path).expanduser()
    return str(folder.absolute()) if folder.exists() or path.startswith((".", "~")) else path


def fetch(path: str, *, weights: bool) -> Path:
    """A model's folder. For a hub name, the small files can come first, so mistakes show early."""
    folder = Path(resolve_path(path))
    if folder.is_dir():
        return folder
    if folder.is_absolute():
        raise UserError(f"{path} is not a folder")
    patterns = [*_SMALL_FILES, INDEX_FILE, "model*.safetensors"] if weights else _SMALL_FILES
    try:
        with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            # Take the commit from a file, as transformers does: a mirror's metadata can lag behind its files.
            commit = Path(hf_hub_download(path, "config.json")).parent.name
            return Path(snapshot_download(path, revision=commit, allow_patterns=patterns))
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise UserError(
            f"{path} is not a folder, and could not be fetched from Hugging Face: {first_line(error)}"
        ) from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} must hold a JSON object")
    return values


def locate_tensors(folder: Path, architecture: Architecture) -> dict[str, Path]:
    """The file of each tensor. Every tensor must be there in its shape, and every stored one used or excused."""
    expected = architecture.hf_shapes()
    files: dict[str, Path] = {}
    for file in _weight_files(folder):
        try:
            with safe_open(file, framework="pt") as stored:
                for name in stored.keys():  # noqa: SIM118 (it is not iterable)
                    header = stored.get_slice(name)
                    if name in expected:
                        _check_header(f"{file}: {name}", tuple(header.get_shape()), header.get_dtype(), expected[name])
                    files[name] = file
        except (OSError, SafetensorError) as error:
            raise UserError(f"{file} is missing or damaged: {first_line(error)}") from None
    if missing := [name for name in expected if name not in files]:
        raise UserError(f"{folder} lacks {_some(missing)}")
    if architecture.tied and _TIED_HEAD in files:
        _check_tied_copy(files, architecture)
        del files[_TIED_HEAD]
    excused = architecture.unused_tensors
    if extra := [name for name in files if name not in expected and not any(fnmatch(name, glob) for glob in excused)]:
        raise UserError(f"{folder} holds {_some(extra)}, for which its config.json has no place")
    return {name: files[name] for name in expected}


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))]
    raise UserError(f"{folder} has no {WEIGHTS_FILE} or {INDEX_FILE}; only safetensors weights are read")


def _check_header(where: str, shape: tuple[int, ...], dtype: str, expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise UserError(f"{where} has shape {list(shape)}, but config.json implies {list(expected)}")
    if dtype not in ("F64", "F32", "F16", "BF16"):
        raise UserError(f"{where} is stored as {dtype}; quantized weights are not supported")


def _check_tied_copy(files: dict[str, Path], architecture: Architecture) -> None:
    (embedding,) = next(rule.sources for rule in architecture.tensors if rule.key == EMBEDDING)
    with safe_open(files[embedding], framework="pt") as first, safe_open(files[_TIED_HEAD], framework="pt") as second:
        if not first.get_tensor(embedding).equal(second.get_tensor(_TIED_HEAD)):
            raise UserError(
                f"config.json says tie_word_embeddings, but {_TIED_HEAD} in {files[_TIED_HEAD]} differs "
                f"from {embedding}; set the field to false"
            )


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
