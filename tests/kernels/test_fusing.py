"""A fused form is used only after it has matched the plain one. These fused forms are stand-ins with faults."""

import sys
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from rlcore.kernels import fusing, plain
from rlcore.kernels.cases import Attention, CachedAttention, DeltaRule, Gate, Linear, Logits, Norm, Product, Rotation
from rlcore.kernels.passes import IN_USE, PLAIN, Passes, passes_for

CASES = [Norm(24), Gate(40, "silu"), Rotation(4, 2, 8, True), Attention(4, 2, 8, True), Logits(512), Product()]
CASES += [CachedAttention(Attention(4, 2, 8, True)), Linear(), DeltaRule(1, 2, 8, 4)]


@pytest.fixture
def fuse(monkeypatch):
    monkeypatch.setitem(fusing._PACKAGES, "cpu", "planted_kernels")
    monkeypatch.setitem(IN_USE, "cpu", PLAIN)

    def fuse(passes, dtype=torch.float32):
        monkeypatch.setitem(sys.modules, "planted_kernels", passes and SimpleNamespace(FUSED=passes))
        return fusing.fuse_passes(CASES, dtype, torch.device("cpu"))

    return fuse


def in_use():
    return passes_for(torch.empty(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_are_used(fuse, dtype):
    right = replace(PLAIN, gate=lambda *args: plain.gate(*args))
    assert fuse(right, dtype).obstacle is None and in_use() is right


@pytest.mark.parametrize("fault", [1.001, torch.nan])
@pytest.mark.parametrize("name", [field.name for field in fields(Passes)])
def test_a_fault_in_any_pass_stops_the_run(fuse, name, fault):
    def faulty(*args):
        result = getattr(PLAIN, name)(*args)
        if name == "add_product":
            return result.mul_(fault)
        return result * fault if torch.is_tensor(result) else (*result[:-1], result[-1] * fault)

    with pytest.raises(fusing.WrongKernel, match=r"the fused kernel for \w+\(.*\) is wrong on cpu.*model.fuse=false"):
        fuse(replace(PLAIN, **{name: faulty}))
    assert in_use() is PLAIN


def test_without_a_compiler_the_plain_forms_run(fuse):
    def uncompiled(*_):
        raise RuntimeError("Failed to find C compiler.")

    assert fuse(replace(PLAIN, gate=uncompiled)).obstacle == "RuntimeError: Failed to find C compiler."
    assert in_use() is PLAIN
    assert "ModuleNotFoundError" in fuse(None).obstacle


def test_fp32_sums_of_bf16_logits_must_be_right_in_fp32(fuse):
    with pytest.raises(fusing.WrongKernel, match="log-sum-exp"):
        fuse(replace(PLAIN, logit_sums=lambda *args: plain.logit_sums(*args) + 0.01), torch.bfloat16)
