"""`rlcore convert`: between a Hugging Face folder and a Megatron-Core distributed checkpoint."""

import math
import shutil
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError

from rlcore.api.model_files import read_config
from rlcore.config.schema import ModelConfig
from rlcore.core.errors import RunError, UserError, first_line
from rlcore.families.registry import read_architecture
from rlcore.families.scalar import is_classifier, read_scalar_architecture
from rlcore.families.slice_map import SliceMap
from rlcore.formats import hf_folder
from rlcore.formats.chat_template import read_chat_template
from rlcore.formats.megatron_weights import is_megatron_checkpoint
from rlcore.formats.pretrained import Pretrained, open_weights
from rlcore.monitor.console import progress, say
from rlcore.weights.conversion import Conversion

Direction = Literal["hf-to-megatron", "megatron-to-hf"]


def convert(direction: Direction, model: ModelConfig, destination: str, dtype: str | None, shard_gib: float) -> None:
    """`model.path` is the source."""
    folder = Path(destination).expanduser().resolve()
    try:
        _check_destination(folder)
        source = _open_source(direction, model)
        shapes, new_dtype = SliceMap.of(source.architecture).hf_shapes, getattr(torch, dtype) if dtype else None
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        _check_room(
            folder, sum(sizes[name] * (new_dtype or own.dtype).itemsize for name, own in source.weights.tensors.items())
        )
        with progress("converting", sum(sizes.values())) as advance:
            conversion = Conversion(source, new_dtype, math.ceil(shard_gib * 2**30), advance)
            (conversion.to_megatron if direction == "hf-to-megatron" else conversion.to_hf)(folder)
    except (OSError, SafetensorError, RuntimeError) as error:  # PyTorch's writer reports a full disk as the last
        raise RunError(f"{folder} was not written: {first_line(error)}") from None
    say(f"The converted model is in {folder}")


def _open_source(direction: Direction, model: ModelConfig) -> Pretrained:
    template = model.chat_template and read_chat_template(model.chat_template)
    folder = hf_folder.fetch(model.path, weights=False)
    if is_megatron_checkpoint(folder) == (direction == "hf-to-megatron"):
        other = "a Megatron checkpoint already" if direction == "hf-to-megatron" else "not a Megatron checkpoint"
        raise UserError(f"{model.path} is {other}; did you mean the other direction?")
    config, where = read_config(folder, model.config_overrides)
    architecture = (read_scalar_architecture if is_classifier(config) else read_architecture)(config, where, model)
    folder = hf_folder.fetch(model.path, weights=True, code=model.trust_remote_code)
    weights = open_weights(folder, architecture)
    return Pretrained(folder, config, architecture, weights, architecture.vocab, chat_template=template)


def _check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and is not overwritten; remove it, or choose another destination")
    if folder == Path.cwd() or folder.is_mount():
        raise UserError(f"{folder} cannot be replaced by the finished folder; name a new folder inside it")


def _check_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free
    if size > free:
        raise UserError(f"{folder} needs {size / 2**30:.3g} GiB, and its disk has {free / 2**30:.3g} GiB free")
