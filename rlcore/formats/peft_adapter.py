"""A LoRA adapter in PEFT's format, read as its base model's weights with the adapter added."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from rlcore.core.errors import UserError
from rlcore.core.files import expanded, read_json
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap, as_index
from rlcore.formats import hf_folder
from rlcore.formats.hf_folder import ADAPTER_CONFIG_FILE
from rlcore.formats.hub import Repository
from rlcore.formats.lora_weights import dithered_to_bfloat16
from rlcore.formats.stored_weights import StoredWeights, some_tensors
from rlcore.formats.tensor_files import Header, read_headers

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
# With any of these, the model is more than its base plus a multiple of B A.
_VARIANTS = ("use_dora", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "use_qalora")
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # other ways to initialise rewrite the base
_REMEDY = "merge it with PEFT's merge_and_unload, and use the merged model's folder"


def is_peft_adapter(folder: Path) -> bool:
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        return False
    if any((folder / name).exists() for name in (hf_folder.WEIGHTS_FILE, hf_folder.INDEX_FILE)):
        raise UserError(
            f"{folder} holds a model's weights and an adapter, which may or may not be merged into them; move "
            f"{ADAPTER_CONFIG_FILE} and {WEIGHTS_FILE} to a folder of their own, and name the one that you mean"
        )
    return True


def base_of(path: str) -> Repository | None:
    """The model that an adapter was trained on, or None if `path` is no adapter's folder."""
    if not is_peft_adapter(folder := expanded(path)):
        return None
    file = folder / ADAPTER_CONFIG_FILE
    config = read_json(file)
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{file} names no base model; set its base_model_name_or_path")
    name = hf_folder.resolve_path(name)
    if not hf_folder.is_hub_name(name) and (not Path(name).is_dir() or is_peft_adapter(Path(name))):
        raise UserError(
            f"{file} names the base model {name}, which is not a model's folder; correct base_model_name_or_path in "
            "that file"
        )
    return Repository(name, config.get("revision") if hf_folder.is_hub_name(name) else None)


@dataclass(frozen=True)
class PeftWeights(StoredWeights):
    base: StoredWeights
    base_model: Repository
    file: Path
    factors: dict[str, tuple[str, str, float]]  # by the weight that they change: A's and B's names, and their scale
    transposed: frozenset[str]  # the weights that are stored as [inputs, outputs], such as GPT-2's

    def read(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        for piece, base in self.base.read(pieces):
            if piece.hf_name not in self.factors:
                yield piece, base
            elif base.dtype == torch.bfloat16:
                yield piece, dithered_to_bfloat16(self._merged(piece, base), piece.hf_region)
            else:
                yield piece, self._merged(piece, base).to(base.dtype)

    def read_exact(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        for piece, base in self.base.read_exact(pieces):
            yield piece, self._merged(piece, base) if piece.hf_name in self.factors else base

    def scaled_factors(self, weight: str) -> tuple[Tensor, Tensor]:
        """A and B, whose product B A is the change of a weight [outputs, inputs]."""
        a, b, scale = self.factors[weight]
        with safe_open(self.file, framework="pt") as stored:
            return stored.get_tensor(a).float(), stored.get_tensor(b).float() * scale

    def _merged(self, piece: Slice, base: Tensor) -> Tensor:
        (a, b), (rows, columns) = self.scaled_factors(piece.hf_name), as_index(piece.hf_region)
        left, right = (a.T, b.T) if piece.hf_name in self.transposed else (b, a)
        return torch.addmm(base.float(), left[rows], right[:, columns])


def with_peft_adapter(base: StoredWeights, base_model: Repository, folder: Path, model: Architecture) -> PeftWeights:
    """Every tensor of the adapter must be used."""
    config, file = read_json(folder / ADAPTER_CONFIG_FILE), folder / WEIGHTS_FILE
    odd = [name for name in _VARIANTS if config.get(name)]
    if config.get("peft_type") != "LORA":
        odd.append("peft_type")
    if config.get("init_lora_weights") not in _KEEP_THE_BASE:
        odd.append("init_lora_weights")
    if odd:
        raise UserError(f"{folder} has {odd[0]}={config.get(odd[0])!r:.60}, and rlcore reads plain LoRA; {_REMEDY}")
    if not isinstance(alpha := config.get("lora_alpha"), int | float):
        raise UserError(f"{folder / ADAPTER_CONFIG_FILE} lacks its lora_alpha")
    headers: dict[str, Header] = {}
    for header in read_headers(file):
        headers[model.own_name(header.name.removeprefix(PREFIX))] = header
    # As in PEFT, each layer's own class overrules the adapter's fan_in_fan_out.
    factors, slice_map = {}, SliceMap.of(model)
    transposed = frozenset(name for rule in slice_map.rules if rule.linear == "transposed" for name in rule.hf_shapes())
    for weight, shape in slice_map.hf_shapes.items():
        names = [f"{weight.removesuffix('.weight')}.lora_{factor}.weight" for factor in "AB"]
        if all(name in headers for name in names):
            a, b = map(headers.pop, names)
            rank, sizes = a.shape[0], shape[::-1] if weight in transposed else shape
            if (a.shape, b.shape) != ((rank, sizes[-1]), (sizes[0], rank)):
                raise UserError(f"{file}: {a.name} does not fit the base model's {weight}, of shape {list(shape)}")
            factors[weight] = a.name, b.name, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if headers:
        left = some_tensors([header.name for header in headers.values()])
        raise UserError(f"{file} holds {left}, which is not a LoRA factor of a weight that rlcore trains; {_REMEDY}")
    return PeftWeights(base.tensors, base.tied_copy, base.unused, base, base_model, file, factors, transposed)
