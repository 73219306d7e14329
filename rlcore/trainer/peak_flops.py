"""The most floating-point operations per second that a rank's device does in matrix products."""

import functools
import math
import re
import time

import torch

# Dense bf16 TFLOP/s from NVIDIA's data sheets, against which MFU is usually given. The first match counts.
_DATA_SHEETS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312, "B200": 2250}


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """For any other device, the best of a few large products. `threads` only keeps the cache apart."""
    is_cuda = device.type == "cuda"
    if is_cuda and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if known := next((tera for part, tera in _DATA_SHEETS.items() if re.search(rf"\b{part}\b", name)), None):
            return known * 1e12
    size, best, end = 4096 if is_cuda else 640, math.inf, time.perf_counter() + 0.1
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    for attempt in range(8):
        start = time.perf_counter()
        float((matrix @ matrix.T)[0, 0])
        best = min(best, time.perf_counter() - start)
        if attempt and time.perf_counter() > end:
            break
    return 2 * size**3 / best
