"""`rlcore convert`: between a Hugging Face folder and a Megatron-Core distributed checkpoint."""

import math
import shutil
from pathlib import Path
from typing import Any, Literal

import torch

from rlcore.chat.format import ChatFormat
from rlcore.config.schema.models import ModelConfig
from rlcore.core.errors import RunError, UserError, first_line
from rlcore.core.files import expanded, read_json
from rlcore.families.registry import is_classifier, read_architecture, read_scalar_architecture
from rlcore.families.slice_map import SliceMap
from rlcore.formats import hf_folder
from rlcore.formats.lora_weights import holds_adapter
from rlcore.formats.megatron_weights import is_megatron_checkpoint
from rlcore.formats.peft_adapter import base_of
from rlcore.formats.pretrained import Pretrained, open_weights
from rlcore.formats.tokenizer import read_chat_template
from rlcore.monitor.console import progress, say, warn
from rlcore.run.model_files import read_config
from rlcore.run.resume import chosen_checkpoint, is_of_a_run
from rlcore.weights.conversion import Conversion

Direction = Literal["hf-to-megatron", "megatron-to-hf"]


def convert(
    direction: Direction,
    model: ModelConfig,
    destination: str,
    dtype: str | None,
    shard_gib: float,
    base: str | None = None,
) -> None:
    """`model.path` is the source."""
    folder = expanded(destination).resolve()
    try:
        _check_destination(folder)
        source = _open_source(direction, model, base)
        shapes, new_dtype = SliceMap.of(source.architecture).hf_shapes, getattr(torch, dtype) if dtype else None
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        trained = sum(sizes[name] * own.dtype_in(new_dtype).itemsize for name, own in source.weights.tensors.items())
        _check_room(folder, trained + sum(tensor.nbytes for tensor in source.weights.unused.values()))
        with progress("converting", sum(sizes.values())) as advance:
            conversion = Conversion(source, new_dtype, math.ceil(shard_gib * 2**30), advance)
            (conversion.to_megatron if direction == "hf-to-megatron" else conversion.to_hf)(folder)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while isinstance(cause, RuntimeError) and cause.__context__:  # PyTorch's writer fails again while it unwinds
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise RunError(f"{folder} was not written: {first_line(cause)}") from None
    say(f"The converted model is in {folder}")


def _open_source(direction: Direction, model: ModelConfig, base: str | None) -> Pretrained:
    template = model.chat_template and read_chat_template(model.chat_template)
    path = str(chosen_checkpoint(expanded(model.path)).folder) if is_of_a_run(model.path) else model.path
    adapter = expanded(path) if (under := base_of(path)) else None
    path, revision = (under.name, under.revision) if under else (path, model.revision)
    folder = hf_folder.fetch(path, revision, weights=False, code=model.trust_remote_code)
    if not adapter:  # that is merged, in either direction
        _check_direction(direction, folder)
    if base and not holds_adapter(folder):
        raise UserError(f"--base has no effect: {folder} is not the checkpoint of a LoRA run")
    config, where = read_config(folder, model.config_overrides)
    architecture = (read_scalar_architecture if is_classifier(config) else read_architecture)(config, where, model)
    _check_small_files(folder, config, template, model.trust_remote_code)
    folder = hf_folder.fetch(path, folder.name if hf_folder.is_hub_name(path) else None, weights=True)
    weights = open_weights(adapter or folder, architecture, base)
    return Pretrained(folder, config, architecture, weights, architecture.vocab, chat_template=template)


def _check_direction(direction: Direction, folder: Path) -> None:
    if not (folder / "config.json").exists() and (iterations := sorted(folder.glob("iter_*"))):
        raise UserError(f"{folder} holds Megatron-LM's iterations; name one, such as {iterations[-1]}")
    if is_megatron_checkpoint(folder) == (direction == "hf-to-megatron"):
        other = "a Megatron checkpoint already" if direction == "hf-to-megatron" else "not a Megatron checkpoint"
        raise UserError(f"{folder} is {other}; did you mean the other direction?")


def _check_small_files(folder: Path, config: dict[str, Any], template: str | None, trust_remote_code: bool) -> None:
    """They are written last, and a fault in one should not cost the whole conversion."""
    for name in ("generation_config.json", "tokenizer_config.json"):
        if (folder / name).exists():
            read_json(folder / name)
    if template:
        ChatFormat(folder, config, template, trust_remote_code)
    elif not any(file for pattern in hf_folder.TOKENIZER_FILES for file in folder.glob(pattern)):
        warn(f"{folder} has no tokenizer files, so the result will have none; training needs them")


def _check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and is not overwritten; remove it, or choose another destination")
    if folder == Path.cwd() or folder.is_mount():
        raise UserError(
            f"{folder} is the working folder or a mount point, so the finished model cannot be renamed to it; name a "
            "new folder inside it"
        )


def _check_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free
    if size > free:
        raise UserError(f"{folder} needs {size / 2**30:.3g} GiB, and its disk has {free / 2**30:.3g} GiB free")
