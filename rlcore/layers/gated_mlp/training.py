"""Megatron's MLP, with gated activations that keep only their input for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor
from torch.nn import functional

from rlcore.compat.megatron import mlp_spec
from rlcore.layers.gated_mlp.kind import Activation, GatedMlp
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
        return _Gated.apply(gate_and_up, functional.silu, torch.ops.aten.silu_backward.grad_input)


class GeGLU(MegatronModule):
    def forward(self, gate_and_up: Tensor) -> Tensor:
        pair = (functional.gelu, torch.ops.aten.gelu_backward.grad_input)
        return _Gated.apply(gate_and_up, *(partial(function, approximate="tanh") for function in pair))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate_and_up: Tensor, activation: Callable[..., Tensor], derivative: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        ctx.activation, ctx.derivative = activation, derivative
        gate, up = gate_and_up.chunk(2, -1)
        return activation(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (gate_and_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_and_up)
        (gate, up), (grad_gate, grad_up) = gate_and_up.chunk(2, -1), result.chunk(2, -1)
        ctx.derivative(grad * up, gate, grad_input=grad_gate)
        torch.mul(ctx.activation(gate), grad, out=grad_up)
        return result, None, None
