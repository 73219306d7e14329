"""Comparing every rank's raw gradients with those of transformers in one process.

The ranks read transformers' gradients from a file, and answer with one number each, so that the controller's work
does not grow with the cluster.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from rlcore.core.batch import TrainGroup
from rlcore.families.slice_map import as_index
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.transformers_model import TransformersModel

# In fp32, the error is the largest difference in a tensor, over that tensor's largest value.
# In bf16, it is the distance from the fp32 gradient, as a multiple of the distance of transformers' own bf16 gradient.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3.0}
_ROUNDED = "bfloat16/"  # before a tensor's name in the file


class Error(NamedTuple):
    size: float
    tensor: str


def save_expected_gradients(source: Pretrained, groups: Sequence[TrainGroup], dtype: str, file: Path) -> None:
    tensors = TransformersModel(source.folder, source.usable_vocab).policy_gradient(groups)
    if dtype == "bfloat16":
        rounded = TransformersModel(source.folder, source.usable_vocab, dtype=torch.bfloat16).policy_gradient(groups)
        tensors |= {_ROUNDED + name: gradient for name, gradient in rounded.items()}
    save_file({name: gradient.clone() for name, gradient in tensors.items()}, file)


def gradient_error(worker: Any, file: Path, dtype: str) -> Error:
    """On a rank, after its backward pass: the worst of the tensors of which it holds a part."""
    expected = load_file(file)
    differences: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for piece, own in worker.models["policy"].gradients():
        name, index = piece.hf_name, as_index(piece.hf_region)
        truth = expected[name][index]
        scale = expected[name].abs().max() if dtype == "float32" else expected[_ROUNDED + name][index] - truth
        differences[name].append(((own.cpu() - truth).flatten(), scale.flatten()))
    errors = []
    for name, parts in differences.items():
        order = math.inf if dtype == "float32" else 2
        ours, scale = (torch.linalg.vector_norm(torch.cat(each), order) for each in zip(*parts, strict=True))
        errors.append(Error(_ratio(float(ours), float(scale)), name))
    return max(errors)


def norm_error(norm: float, file: Path, dtype: str) -> Error:
    """The norm that clipping uses. It is wrong if a replicated weight counts twice, though each gradient is right."""
    expected = load_file(file)
    names = [name for name in expected if not name.startswith(_ROUNDED)]
    truth = scale = math.hypot(*(float(expected[name].double().norm()) for name in names))
    if dtype == "bfloat16":
        scale = math.hypot(*(float((expected[_ROUNDED + name] - expected[name]).norm()) for name in names))
    return Error(_ratio(abs(norm - truth), scale), "the gradient's norm")


def _ratio(error: float, scale: float) -> float:
    """NaN would pass for small in a comparison, so it counts as infinite."""
    if error == 0:  # as for an expert that got no token
        return 0.0
    return error / scale if scale > 0 and math.isfinite(error) else math.inf
