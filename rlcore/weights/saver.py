"""Writing the weights of a Hugging Face folder, or of a PEFT adapter."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlcore.core.errors import first_line
from rlcore.core.files import write_json
from rlcore.families.lora import Lora
from rlcore.families.multimodal import name_in_memory
from rlcore.formats.hf_folder import INDEX_FILE, WEIGHTS_FILE
from rlcore.formats.pretrained import Pretrained
from rlcore.weights.streams import NamedTensors

SHARD_BYTES = 2**30  # the writer holds one shard in memory


def write_hf_weights(
    tensors: NamedTensors, source: Pretrained, dtype: torch.dtype | None, folder: Path, shard_bytes: int
) -> None:
    """`tensors` go by the slice map's names. The folder gets the source's, and its unused tensors in `dtype`."""
    contents: list[list[str]] = []
    total = 0
    for shard in _shards(_as_in_source(tensors, source, dtype), shard_bytes):
        write_safetensors(shard, folder / str(len(contents)))
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = WEIGHTS_FILE if len(contents) == 1 else f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    write_json({"metadata": {"total_size": total}, "weight_map": weight_map}, folder / INDEX_FILE)


def write_peft_adapter(tensors: NamedTensors, lora: Lora, base: str, commit: str | None, folder: Path) -> None:
    is_inside = lora.model.text_config is not None
    folder.mkdir()
    named = {f"base_model.model.{name_in_memory(name) if is_inside else name}": tensor for name, tensor in tensors}
    write_safetensors(named, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": commit,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        # A vision tower has modules of the same names.
        "target_modules": rf".*language_model\..*\.({'|'.join(lora.names)})" if is_inside else lora.names,
        "inference_mode": True,
    }
    write_json(config, folder / "adapter_config.json")


def write_safetensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # its word for a full disk
        raise OSError(first_line(error)) from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner reads


def unused_tensors(source: Pretrained, dtype: torch.dtype | None) -> NamedTensors:
    for name, tensor in source.weights.read_unused():
        yield name, tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def _as_in_source(tensors: NamedTensors, source: Pretrained, dtype: torch.dtype | None) -> NamedTensors:
    for name, tensor in tensors:
        yield source.weights.tensors[name].name, tensor
        if source.weights.tied_copy and name == f"{source.architecture.names.embedding}.weight":
            yield source.weights.tied_copy, tensor.clone()
    yield from unused_tensors(source, dtype)


def _shards(tensors: NamedTensors, shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
