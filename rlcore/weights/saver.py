"""Writing the weights of a Hugging Face folder, or of a PEFT adapter."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from rlcore.core.errors import first_line
from rlcore.core.files import write_json
from rlcore.families.lora import Lora
from rlcore.families.multimodal import name_in_memory
from rlcore.formats import peft_adapter
from rlcore.formats.hf_folder import ADAPTER_CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from rlcore.formats.hub import Repository
from rlcore.formats.peft_adapter import PREFIX, PeftWeights
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.stored_weights import StoredWeights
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


def write_peft_adapter(tensors: NamedTensors, lora: Lora, start: StoredWeights, base: Repository, folder: Path) -> None:
    """`start` and `base` are the model that the run began with. If that was an adapter too, both become one."""
    is_inside, factors, rank, alpha = lora.model.text_config is not None, dict(tensors), lora.rank, lora.alpha
    # A vision tower has modules of the same names.
    targets: str | Sequence[str] = rf".*language_model\..*\.({'|'.join(lora.names)})" if is_inside else lora.names
    has_other_targets = False
    if isinstance(start, PeftWeights):
        own, base = len(factors), start.base_model
        factors, rank = _stacked(factors, lora, start)
        alpha, has_other_targets = rank, len(factors) > own
    named = {name_in_memory(name) if is_inside else name: tensor for name, tensor in factors.items()}
    if has_other_targets:
        targets = sorted({name.rpartition(".lora_")[0] for name in named})
    folder.mkdir()
    write_safetensors({PREFIX + name: tensor for name, tensor in named.items()}, folder / peft_adapter.WEIGHTS_FILE)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": targets,
        "inference_mode": True,
    }
    write_json(config, folder / ADAPTER_CONFIG_FILE)


def _stacked(factors: dict[str, Tensor], lora: Lora, start: PeftWeights) -> tuple[dict[str, Tensor], int]:
    """The sum of two adapters is one of the sum of their ranks. Its scale is 1."""
    pairs = {weight.removesuffix(".weight"): [start.scaled_factors(weight)] for weight in start.factors}
    for module in (name.removesuffix(".lora_A.weight") for name in factors if name.endswith(".lora_A.weight")):
        a, b = (factors[f"{module}.lora_{factor}.weight"].float() for factor in "AB")
        pairs.setdefault(module, []).append((a, b * lora.scale))
    rank, stacked = max(sum(len(a) for a, _ in own) for own in pairs.values()), {}
    for module, own in pairs.items():
        a, b = torch.cat([a for a, _ in own]), torch.cat([b for _, b in own], dim=1)
        stacked[f"{module}.lora_A.weight"] = functional.pad(a, (0, 0, 0, rank - len(a)))
        stacked[f"{module}.lora_B.weight"] = functional.pad(b, (0, rank - len(a)))
    return stacked, rank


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
