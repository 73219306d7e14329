"""Time the forest's attention on a GPU in bf16, beside PyTorch's, or search for faster tile sizes.

    python -m tools.attention_speed
    python -m tools.attention_speed --search --widths 128

PyTorch's kernels take only sequences of one length that share nothing, so the comparison is made on those. The speeds
count the products that causal attention needs: two forward and four backward.
"""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from rlcore.core.forest import Forest
from rlcore.kernels.cases import Scoring
from rlcore.kernels.gpu import attention
from rlcore.kernels.gpu.attention import Tilings
from rlcore.kernels.gpu.attention_tiles import Tiling
from tools.compile_kernels import launches_only_compile, resources

TOKENS, LENGTHS = 32_768, (2048, 16_384)
HEADS = {64: (14, 2), 128: (32, 8), 256: (16, 2)}  # by their width: those of Qwen2.5-0.5B, Qwen3-8B and Qwen3.5-35B
BACKENDS = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def inputs(width: int, tokens: int, device: str) -> list[Tensor]:
    heads, kv_heads = HEADS[width]
    shapes = [(tokens, count, width) for count in (heads, kv_heads, kv_heads)]
    return [torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for shape in shapes]


def ours(width: int, length: int, tokens: int = TOKENS) -> Attend:
    forest = Forest.of(list(np.arange(tokens, dtype=np.int32).reshape(-1, length)))
    return partial(attention.attend, forest=forest, scoring=Scoring(width**-0.5))


def pytorchs(backend: SDPBackend, length: int, *heads: Tensor) -> Tensor:
    query, key, value = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in heads)
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def teraflops(attend: Attend, width: int, length: int, *, is_backward: bool) -> float:
    heads = inputs(width, TOKENS, "cuda")
    grad = torch.randn_like(output := attend(*heads))
    backward = partial(torch.autograd.grad, output, heads, grad, retain_graph=True)
    milliseconds = do_bench(backward if is_backward else partial(attend, *heads), 10, 40, return_mode="median")
    return float((4 if is_backward else 2) * TOKENS * length * HEADS[width][0] * width / milliseconds / 1e9)


def compare(width: int) -> None:
    for length in LENGTHS:
        contestants = {name: partial(pytorchs, backend, length) for name, backend in BACKENDS.items()}
        for name, attend in ({"rlcore": ours(width, length)} | contestants).items():
            try:
                speeds = [f"{teraflops(attend, width, length, is_backward=each):.0f}" for each in (False, True)]
            except RuntimeError:
                if name not in BACKENDS:
                    raise
                speeds = ["refused"] * 2
            print(f"width {width:<4}{length:7,} tokens  {name:18}TFLOP/s forward {speeds[0]}, backward {speeds[1]}")


def search(width: int, compilers: ProcessPoolExecutor) -> None:
    """Each kernel's tiling is varied while the other two keep theirs. One that spills registers is not timed."""
    usual = attention.tilings_for(inputs(width, 1, "cuda")[0])
    gpu: Any = torch.cuda.get_device_properties()
    shapes = product([(64, 4), (64, 8), (128, 4), (128, 8)], (32, 64, 128), (2, 3, 4, 5))
    tilings = [Tiling(own, step, warps, stages) for (own, warps), step, stages in shapes]
    fits = partial(_fits, width, 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
    for kernel in Tilings._fields:
        candidates, speeds = [usual._replace(**{kernel: each}) for each in {*tilings, getattr(usual, kernel)}], {}
        for candidate, is_usable in zip(candidates, list(compilers.map(fits, candidates)), strict=True):
            if is_usable or candidate == usual:
                with patch.object(attention, "tilings_for", return_value=candidate):
                    speeds[candidate] = [
                        teraflops(ours(width, length), width, length, is_backward=kernel != "forward")
                        for length in LENGTHS
                    ]
        for candidate in dict.fromkeys([*sorted(speeds, key=lambda each: -np.prod(speeds[each]))[:4], usual]):
            figures, mark = (
                " and ".join(f"{each:.0f}" for each in speeds[candidate]),
                " (in use)" * (candidate == usual),
            )
            print(f"width {width:<4}{kernel:8}{getattr(candidate, kernel)[:4]}: {figures} TFLOP/s{mark}", flush=True)


def _fits(width: int, capability: int, shared_bytes: int, tilings: Tilings) -> bool:
    """It leaves the kernels in Triton's cache, so that many can be compiled at once."""
    with launches_only_compile(capability) as kernels, patch.object(attention, "tilings_for", return_value=tilings):
        output = ours(width, 256, 256)(*inputs(width, 256, "cpu"))
        output.backward(torch.ones_like(output))
    return all(
        each.metadata.shared <= shared_bytes and not resources(each.asm["cubin"])[1] for each in kernels.values()
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--widths", type=int, nargs="+", choices=HEADS, default=list(HEADS), help="of a head")
    parser.add_argument("--search", action="store_true", help="print the fastest tilings of each kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("SKIPPED the attention's speed: there is no GPU")
        return 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as compilers:
        for width in options.widths:
            search(width, compilers) if options.search else compare(width)
    return 0


if __name__ == "__main__":
    sys.exit(main())
