"""The plain forms define the fused ones, so they are held to the formulas, and their backward passes to autograd."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from rlcore.kernels import plain
from rlcore.kernels.cases import Norming

NORMING = Norming(0.1, 1.0)


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def normed(hidden, weight):
    return functional.rms_norm(hidden, weight.shape, weight + 1, 0.1)


def test_norm():
    hidden, update, *pulls, weight = tensors(*[(5, 1, 12)] * 4, (12,))
    expected = hidden + update, normed(hidden + update, weight)
    grads = torch.autograd.grad(expected, (hidden, weight), pulls)
    with torch.no_grad():
        assert_close(plain.norm(hidden, update, weight, NORMING), expected)
        assert_close(plain.norm_backward(*pulls, expected[0], weight, NORMING), grads)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate(activation):
    gate_and_up, pull = tensors((5, 24), (5, 12))
    gates, up = gate_and_up.chunk(2, -1)
    expected = up * (functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh"))
    (grad,) = torch.autograd.grad(expected, gate_and_up, pull)
    with torch.no_grad():
        assert_close(plain.gate(gate_and_up, activation), expected)
        assert_close(plain.gate_backward(pull, gate_and_up, activation), grad)


@pytest.mark.parametrize("has_norms", [False, True])
def test_rotation(has_norms):
    qkv, turns, *weights = tensors((5, 2, 5, 8), (5, 2, 4), (8,), (8,))
    pulls = tensors((5, 6, 8), (5, 2, 8), (5, 2, 8))
    expected = [qkv[:, :, :3].flatten(1, 2), qkv[:, :, 3], qkv[:, :, 4]]
    for number, weight in enumerate(weights):
        heads = normed(expected[number], weight) if has_norms else expected[number]
        turned = torch.complex(*heads.chunk(2, -1)) * torch.complex(*turns.chunk(2, 1))
        expected[number] = torch.cat([turned.real, turned.imag], -1)
    grads = torch.autograd.grad(expected, (qkv, *weights), pulls, allow_unused=True)
    norms = plain.HeadNorms(*weights, NORMING) if has_norms else None
    with torch.no_grad():
        assert_close(plain.rotate(qkv, turns, norms), expected)
        assert_close(plain.rotate_backward(*pulls, qkv if has_norms else None, turns, norms), grads)
