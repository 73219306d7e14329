"""Writing a Hugging Face folder."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlcore.families.hf_folder import INDEX_FILE, TOKENIZER_FILES, WEIGHTS_FILE, read_json
from rlcore.families.pretrained import Pretrained

SHARD_BYTES = 2 * 2**30  # the writer holds one shard in memory


def save_pretrained(
    tensors: Iterable[tuple[str, Tensor]], source: Pretrained, dtype: torch.dtype, folder: Path
) -> None:
    """The folder appears only when it is complete."""
    partial = folder.with_name(f"{folder.name}.partial")
    partial.mkdir()
    _write_configs(source, dtype, partial)
    for file in (file for pattern in TOKENIZER_FILES for file in source.folder.glob(pattern)):
        copy = partial / file.relative_to(source.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    _write_weights(tensors, partial)
    partial.rename(folder)


def _write_configs(source: Pretrained, dtype: torch.dtype, folder: Path) -> None:
    # The source's own spelling stays, so that whichever transformers read it also reads this.
    config = read_json(source.folder / "config.json")
    for spelling in [name for name in ("dtype", "torch_dtype") if name in config] or ["torch_dtype"]:
        config[spelling] = str(dtype).removeprefix("torch.")
    _write_json(config, folder / "config.json")

    if (source.folder / "generation_config.json").exists():
        generation = read_json(source.folder / "generation_config.json")
    else:
        generation = {name: config[name] for name in ("bos_token_id", "pad_token_id") if name in config}
    declared = generation.get("eos_token_id")
    ids = [declared] if isinstance(declared, int) else declared or []
    if added := sorted(source.stop_ids - set(ids)):  # elsewhere too, a reply ends where it did in training
        generation["eos_token_id"] = ids + added
    _write_json(generation, folder / "generation_config.json")


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    contents: list[list[str]] = []
    total = 0
    for shard in _shards(tensors):
        save_file(shard, folder / str(len(contents)), metadata={"format": "pt"})
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = WEIGHTS_FILE if len(contents) == 1 else f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        shutil.copymode(folder / "config.json", folder / file)  # safetensors makes files that only their owner reads
        weight_map |= dict.fromkeys(names, file)
    if len(contents) > 1:
        _write_json({"metadata": {"total_size": total}, "weight_map": weight_map}, folder / INDEX_FILE)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard


def _write_json(values: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")
