"""Megatron's MLP, with gated activations that keep only their input for the backward pass."""

from typing import Any

import torch
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor

from rlcore.compat.megatron import mlp_spec
from rlcore.kernels.cases import Activation
from rlcore.kernels.passes import passes_for
from rlcore.layers.gated_mlp.kind import GatedMlp
from rlcore.layers.recompute import recomputable
from rlcore.layers.training import Modules, SublayerSpec


def gated_mlp_spec(kind: GatedMlp, modules: Modules) -> SublayerSpec:
    row = modules.normed_row if kind.output_norm else modules.row
    return SublayerSpec(modules.norm_before_column, mlp_spec(mlp_submodules(modules.column, row, kind.activation)))


def mlp_submodules(column: Any, row: Any, activation: Activation) -> MLPSubmodules:
    gate = {"silu": SwiGLU, "gelu_tanh": GeGLU}[activation]
    return MLPSubmodules(linear_fc1=column, linear_fc2=row, activation_func=gate)


class SwiGLU(MegatronModule):
    """[..., 2 * ffn] to [..., ffn]. Megatron's unfused version keeps two more tensors of the output's size."""

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return _gated(gate_and_up, "silu")


class GeGLU(MegatronModule):
    def forward(self, gate_and_up: Tensor) -> Tensor:
        return _gated(gate_and_up, "gelu_tanh")


def _gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    inner: Tensor = recomputable(lambda own: _Gated.apply(own, activation), gate_and_up)
    return inner


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        ctx.activation = activation
        return passes_for(gate_and_up).gate(gate_and_up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return passes_for(grad).gate_backward(grad, *ctx.saved_tensors, ctx.activation), None
