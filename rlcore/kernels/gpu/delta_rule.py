"""The gated delta rule through flash-linear-attention's kernels, where that package is installed."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.kernels import plain_delta_rule
from rlcore.kernels.plain_delta_rule import DeltaInputs


def delta_rule(inputs: DeltaInputs, states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    if inputs.value.dtype == torch.float32 or not find_spec("fla"):  # its fp32 products are rounded to TF32
        return plain_delta_rule.delta_rule(inputs, states, lengths)
    return with_flash_linear_attention(inputs, states, lengths)


def with_flash_linear_attention(inputs: DeltaInputs, states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    ends = np.cumsum([0, *lengths])
    output, last_states = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        *(each.unsqueeze(0) for each in inputs),
        scale=1.0,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=on_device(ends, states.device),
        cu_seqlens_cpu=torch.from_numpy(ends),  # without this copy, it would wait for the GPU to read them
    )
    return output.squeeze(0), last_states
