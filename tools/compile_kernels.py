"""Compile the Triton kernels for GPUs that this machine need not have, and report what each takes of one.

    python -m tools.compile_kernels [--capability 90] [--shapes qwen3_8b gemma3_1b]

It needs Triton. Exits with 1 if a kernel spills registers to memory, or wants more shared memory than the GPU has.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from rlcore.core.layout import Layout
from rlcore.families.registry import read_architecture
from rlcore.kernels import plain
from rlcore.kernels.cases import Case
from rlcore.kernels.checks import Inputs, results_of
from rlcore.kernels.gpu import FUSED
from tools.shapes import SHAPES

# Bytes for one program. Kernels for sm_80 also run on sm_86 and sm_89, which have less than an A100.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
USUAL_SHAPES = ("qwen2_5_500m", "qwen3_8b", "gemma3_1b")  # their heads are 64, 128 and 256 wide


class Compiled(NamedTuple):
    case: Case
    name: str
    registers: int
    spilled: int  # bytes for each thread
    shared: int


def cases_of(shapes: Iterable[str]) -> list[Case]:
    models = (read_architecture(SHAPES[shape], "config.json") for shape in shapes)
    return list(dict.fromkeys(case for each in models for case in each.kernel_cases(Layout(1, 1, (each.layers,)))))


def compiled(case: Case, dtype: torch.dtype, capability: int, tokens: Iterable[int] = (37,)) -> list[Compiled]:
    """Each distinct kernel that the case launches, at any of these numbers of tokens."""
    passes = replace(FUSED, add_product=plain.add_product)  # that one is cuBLAS's
    with launches_only_compile(capability) as kernels:
        for count in tokens:
            list(results_of(passes, case, Inputs(dtype, dtype, torch.device("cpu"), count)))
    return [Compiled(case, each.name, *resources(each.asm["cubin"]), each.metadata.shared) for each in kernels.values()]


@contextmanager
def launches_only_compile(capability: int) -> Iterator[dict[str, Any]]:
    """Triton specialises and compiles a kernel as for a real launch. The result is collected, by its hash."""
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernel = run(function, *args, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=capability // 10)),
    ):
        yield kernels


def resources(cubin: bytes) -> tuple[int, int]:
    """The registers of a thread, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = re.search(r"REG:(\d+) STACK:(\d+)", usage)
    assert found, usage
    return int(found[1]), int(found[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capability", type=int, nargs="+", choices=SHARED_MEMORY, default=list(SHARED_MEMORY))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=USUAL_SHAPES)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    options, has_failed = parser.parse_args(), False
    print(f"{'GPU':7}{'kernel':28}{'registers':>10}{'spilled':>9}{'shared KiB':>12}  case")
    for capability in options.capability:
        for case in cases_of(options.shapes):
            for _, name, registers, spilled, shared in compiled(case, getattr(torch, options.dtype), capability):
                print(f"sm_{capability:<4}{name:28}{registers:10}{spilled:9}{shared / 1024:12.0f}  {case}", flush=True)
                has_failed |= bool(spilled) or shared > SHARED_MEMORY[capability]
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
