"""Putting the fused passes to use, once they have matched the plain ones on this very device."""

import functools
from collections.abc import Iterable
from importlib import import_module
from typing import NamedTuple

import torch

from rlcore.compat.torch_errors import is_out_of_memory
from rlcore.core.errors import RunError, first_line
from rlcore.kernels.cases import Case
from rlcore.kernels.checks import departures
from rlcore.kernels.passes import IN_USE, PLAIN, Passes

_PACKAGES = {"cpu": "rlcore.kernels.cpu", "cuda": "rlcore.kernels.gpu"}


class Fusion(NamedTuple):
    error: float = 0.0  # the largest, relative to a result's largest value
    obstacle: str | None = None  # why the fused forms cannot be built here


class WrongKernel(RunError):
    pass


def has_fused_passes(device_type: str) -> bool:
    return device_type in _PACKAGES


def fuse_passes(cases: Iterable[Case], dtype: torch.dtype, device: torch.device) -> Fusion:
    """Compiles the kernels for these cases, and checks them. Without cases or a compiler, the plain forms run."""
    IN_USE[device.type], cases = PLAIN, list(cases)
    if not cases or not has_fused_passes(device.type):
        return Fusion()
    try:
        fused: Passes = import_module(_PACKAGES[device.type]).FUSED
        error = max(_checked(fused, case, dtype, device) for case in cases)
    except Exception as failure:  # a compiler fails in many ways: it is missing, or lacks a header, or this GPU
        if isinstance(failure, WrongKernel) or is_out_of_memory(failure):
            raise
        return Fusion(obstacle=f"{type(failure).__name__}: {first_line(failure)}")
    IN_USE[device.type] = fused
    return Fusion(error)


@functools.cache
def _checked(fused: Passes, case: Case, dtype: torch.dtype, device: torch.device) -> float:
    found = departures(fused, case, dtype, device)
    for result, error, tolerance in found:
        if not error <= tolerance:
            raise WrongKernel(
                f"the fused kernel for {case} is wrong on {device}: its {result} is off by {error.item():.2g} of the "
                f"largest value, and at most {tolerance:g} is allowed. Set model.fuse=false, and please report this"
            )
    return max(each.error.item() for each in found)
