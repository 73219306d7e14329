"""The time that a CPU rank's trace spends inside matrix products, and their floating-point operations."""

import gzip
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

# For each operator: which input is the left factor, which one has the product's columns, and on which axis.
# A kernel that is no operator of PyTorch's shows in a trace only if it records its name and its inputs.
_PRODUCTS = {
    **dict.fromkeys(["aten::mm", "aten::bmm"], (0, 1, -1)),
    **dict.fromkeys(["aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"], (1, 2, -1)),
    **dict.fromkeys(["mkldnn::_linear_pointwise", "aten::mkldnn_linear", "rlcore::linear"], (0, 1, 0)),
    "mkl::_mkl_linear": (0, 2, 0),
}


class Products(NamedTuple):
    seconds: float
    flops: float

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s in matrix products, for {self.flops / 1e12:.2f} TFLOP"


def traced_products(trace: Path) -> Products:
    """A product that another one calls counts once. Those inside a fused attention kernel do not count."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    busy_until: dict[int, float] = defaultdict(float)  # by thread
    microseconds = flops = 0.0
    for event in sorted((e for e in events if e.get("name") in _PRODUCTS), key=lambda e: (e["ts"], -e["dur"])):
        if event["ts"] >= busy_until[event["tid"]]:
            busy_until[event["tid"]] = event["ts"] + event["dur"]
            microseconds += event["dur"]
            flops += _flops(event)
    return Products(microseconds / 1e6, flops)


def _flops(event: dict[str, Any]) -> float:
    shapes, (left, right, axis) = event["args"]["Input Dims"], _PRODUCTS[event["name"]]
    if event["name"] == "mkldnn::_linear_pointwise" and len(shapes) == 5:
        right += 1  # this form also takes an operand for the result, such as a residual, before the weight
    return float(2 * math.prod(shapes[left]) * shapes[right][axis])
