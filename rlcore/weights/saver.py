"""Writing a model in one process: as a Hugging Face folder, a PEFT adapter or a Megatron-Core checkpoint.

With the weights go the small files: the configs, the tokenizer and the chat template.
"""

import functools
import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.core.bins import runs_within
from rlcore.core.errors import OutOfSync
from rlcore.core.files import read_json, write_json
from rlcore.families.architecture import multimodal_name
from rlcore.families.lora import Lora
from rlcore.families.quantization import without_quantization
from rlcore.families.slice_map import Slice, SliceMap, as_index
from rlcore.formats import peft_adapter
from rlcore.formats.hf_folder import (
    ADAPTER_CONFIG_FILE,
    INDEX_FILE,
    LICENCE_FILES,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    WEIGHTS_FILE,
    copy_small_files,
)
from rlcore.formats.hub import Repository
from rlcore.formats.megatron_weights import ORIGIN_FILE, describe_origin
from rlcore.formats.peft_adapter import PREFIX, PeftWeights
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.stored_weights import StoredWeights
from rlcore.formats.tensor_files import in_shards, write_safetensors
from rlcore.formats.tokenizer import correct_tokenizer_class
from rlcore.formats.torch_dist import Place, write_data_file, write_index
from rlcore.formats.unused_files import write_unused
from rlcore.weights.streams import NamedTensors, WeightStream

SHARD_BYTES = 2**30  # the writer holds one shard in memory
_DTYPE_FIELDS = ("dtype", "torch_dtype")


def write_hf_weights(tensors: NamedTensors, source: Pretrained, folder: Path, shard_bytes: int) -> None:
    """`tensors` go by the slice map's names. The folder gets the source's names, stacks and unused tensors."""
    contents: list[list[str]] = []
    total = 0
    for shard in in_shards(_as_in_source(tensors, source), shard_bytes):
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
    is_multimodal, factors, rank, alpha = lora.model.text_config is not None, dict(tensors), lora.rank, lora.alpha
    # A vision tower has modules of the same names.
    targets: str | Sequence[str] = rf".*language_model\..*\.({'|'.join(lora.names)})" if is_multimodal else lora.names
    has_other_targets = False
    if isinstance(start, PeftWeights):
        own, base = len(factors), start.base_model
        factors, rank = _stacked(factors, lora, start)
        alpha, has_other_targets = rank, len(factors) > own
    named = {multimodal_name(name) if is_multimodal else name: tensor for name, tensor in factors.items()}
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
        "fan_in_fan_out": any(target.fused.linear == "transposed" for target in lora.targets),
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


def _as_in_source(tensors: NamedTensors, source: Pretrained) -> NamedTensors:
    weights, embedding = source.weights, f"{source.architecture.names.embedding}.weight"
    stacks: dict[str, Tensor] = {}  # those that still lack a part
    lacking: dict[str, int] = {}
    for name, tensor in tensors:
        stored = weights.tensors[name]
        if not stored.part:
            yield stored.name, tensor[0] if stored.is_scalar else tensor
        else:
            if stored.name not in stacks:
                stacks[stored.name] = tensor.new_empty(stored.part.stack_shape)
                lacking[stored.name] = math.prod(stored.part.stack_shape)
            stacks[stored.name][as_index(stored.part.region_of(tuple(map(range, tensor.shape))))] = tensor
            lacking[stored.name] -= tensor.numel()
            if not lacking[stored.name]:
                yield stored.name, stacks.pop(stored.name)
        if weights.tied_copy and name == embedding:
            yield weights.tied_copy, tensor.clone()
    if stacks:
        raise OutOfSync(f"the weights did not hold every part of {next(iter(stacks))}")
    yield from weights.read_unused()


def write_megatron_weights(
    pieces: list[Slice],
    stream: WeightStream,
    source: Pretrained,
    dtype: torch.dtype | None,
    folder: Path,
    shard_bytes: int,
) -> None:
    """`stream` brings `pieces` in their order, each in a tensor of its own."""
    slice_map, by_key = SliceMap.of(source.architecture), defaultdict(set)
    for piece in pieces:
        by_key[piece.key].add(source.weights.tensors[piece.hf_name].dtype_in(dtype))
    # One tensor has one dtype, which must hold each of its sources exactly.
    dtypes = {key: functools.reduce(torch.promote_types, own) for key, own in by_key.items()}
    shapes = slice_map.stored_shapes()

    def chunks(count: int) -> Iterator[tuple[Place, Tensor]]:
        for _, (piece, values) in zip(range(count), stream, strict=False):
            yield Place(piece.key, piece.index, piece.region, shapes[piece.key]), values.to(dtypes[piece.key])

    by_file = runs_within(shard_bytes, pieces, lambda piece: piece.numel * dtypes[piece.key].itemsize)
    files = [write_data_file(folder, number, chunks(len(own))) for number, own in enumerate(by_file)]
    write_index(folder, files, slice_map)
    write_origin(source, dtype, folder, write_unused(source.weights, folder, shard_bytes))


def write_origin(
    source: Pretrained, dtype: torch.dtype | None, folder: Path, unused_files: Iterable[str], **further: Any
) -> None:
    """Writes what a Megatron checkpoint needs to be converted back."""
    origin = describe_origin(source.weights, source.architecture, dtype, unused_files)
    write_json(origin | further, folder / ORIGIN_FILE)


def write_small_files(source: Pretrained, dtype: torch.dtype | None, folder: Path) -> None:
    """Call it last: without config.json, no one takes what a killed process left behind for a model."""
    replaced = TEMPLATE_FILES if source.chat_template else ()
    patterns = [each for each in (*TOKENIZER_FILES, *PROCESSOR_FILES, *LICENCE_FILES) if each not in replaced]
    copy_small_files(source.folder, patterns, folder)
    correct_tokenizer_class(folder)
    if source.chat_template:
        _write_chat_template(source.chat_template, folder)
    config = without_quantization(source.config)
    if dtype:  # the source's own spelling stays, so that whichever transformers read it also reads this
        config = _with_dtype(config, str(dtype).removeprefix("torch."), add=True)
    for name, values in {"generation_config.json": _generation_config(source), "config.json": config}.items():
        if (source.folder / name).exists() and read_json(source.folder / name) == values:
            shutil.copyfile(source.folder / name, folder / name)
        else:
            write_json(values, folder / name)


def _with_dtype(config: dict[str, Any], dtype: str, add: bool = False) -> dict[str, Any]:
    """A multimodal model states it for each of its parts too."""
    parts = {name: _with_dtype(value, dtype) for name, value in config.items() if isinstance(value, dict)}
    spellings = [name for name in _DTYPE_FIELDS if name in config] or (["torch_dtype"] if add else [])
    return config | parts | dict.fromkeys(spellings, dtype)


def _generation_config(source: Pretrained) -> dict[str, Any]:
    if (source.folder / "generation_config.json").exists():
        generation = read_json(source.folder / "generation_config.json")
    else:
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = {name: source.config[name] for name in names if name in source.config}
    declared = generation.get("eos_token_id")
    ids = [declared] if isinstance(declared, int) else declared or []
    if added := sorted(source.stop_ids - set(ids)):  # elsewhere too, a reply ends where it did in training
        generation["eos_token_id"] = ids + added
    return generation


def _write_chat_template(template: str, folder: Path) -> None:
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    file = folder / "tokenizer_config.json"
    if file.exists() and "chat_template" in (settings := read_json(file)):  # where older readers look
        write_json(settings | {"chat_template": template}, file)
