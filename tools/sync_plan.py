"""The sync plans of Qwen3-235B-A22B: what an engine rank receives, in how many transfers, and how long planning takes.

    python -m tools.sync_plan

It needs no devices and no vLLM. Exits with 1 if an engine rank receives over 1.25 times what it holds, if a rank sends
over 1.25 times the mean, or if a rank plans for 30 seconds or more.
"""

import math
import sys
import time
from typing import NamedTuple

import torch

from rlcore.config.schema.models import ParallelConfig
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import layout_for
from rlcore.families.registry import read_architecture
from rlcore.families.slice_map import SliceMap
from rlcore.monitor.console import print_rows
from rlcore.weights.messages import Message
from rlcore.weights.sync_plan import SyncPlan, estimated_needs
from tools.shapes import SHAPES

BUCKET_MIB, MAX_RATIO, MAX_SECONDS = 64, 1.25, 30
SPLIT = ParallelConfig(tp=4, pp=8, ep=16)


class Case(NamedTuple):
    trainers: int
    separate_engines: int  # their ranks; 0 if they are colocated
    tp: int
    ep: int


CASES = [
    *(Case(128, 0, tp, ep) for tp in (8, 16) for ep in (1, tp)),
    Case(128, 64, 8, 8),
    Case(512, 0, 16, 1),
]


def held_bytes(model: Architecture, tp: int) -> float:
    """By an engine rank. It is worked out from the tensors' sizes, and not from the regions that the plan uses."""

    def share(name: str, shape: tuple[int, ...]) -> float:
        if len(shape) == 1 or name.endswith("mlp.gate.weight"):  # norms and routers
            return 1
        return 1 / min(tp, model.kv_heads) if name.endswith(("k_proj.weight", "v_proj.weight")) else 1 / tp

    return sum(2 * math.prod(shape) * share(name, shape) for name, shape in SliceMap.of(model).hf_shapes.items())


def measure(model: Architecture, case: Case) -> tuple[dict[str, str], bool]:
    slice_map, layout = SliceMap.of(model), layout_for(SPLIT, model, case.trainers // SPLIT.ranks_per_dp)
    first = case.trainers if case.separate_engines else 0
    engines = range(first, first + (case.separate_engines or case.trainers))
    needs = estimated_needs(slice_map, case.tp, case.ep)
    began = time.process_time()
    plan = SyncPlan(slice_map, layout, engines, needs, torch.bfloat16, BUCKET_MIB * 2**20)
    rounds = plan.rounds_of(engines[-1])
    _, incoming = ([Message(bucket, torch.bfloat16) for bucket in own if bucket] for own in zip(*rounds, strict=True))
    seconds, traffic = time.process_time() - began, plan.traffic()
    # With the padding and the checksums, for the rank whose messages were laid out.
    on_the_wire = sum(message.nbytes for message in incoming)
    held, received = held_bytes(model, case.tp), max(on_the_wire, *traffic.received.values())
    spread = max(traffic.sent.values()) * case.trainers / traffic.sent.total()
    row = {
        "trainer": str(case.trainers),
        "engines": f"{len(engines)} {'separate' if case.separate_engines else 'colocated'}",
        "TP": str(case.tp),
        "EP": str(case.ep),
        "holds GB": f"{held / 1e9:.1f}",
        "receives": f"{received / held:.3f} x",
        "transfers": f"{max(traffic.transfers.values()):,}",
        "rounds": f"{plan.rounds:,}",
        "busiest sender": f"{spread:.2f} x mean",
        "planning": f"{seconds:.1f} s",
    }
    return row, received <= MAX_RATIO * held and spread <= MAX_RATIO and seconds < MAX_SECONDS


def main() -> int:
    model = read_architecture(SHAPES["qwen3_235b_a22b"], "config.json")
    rows, verdicts = zip(*(measure(model, case) for case in CASES), strict=True)
    print_rows(list(rows[0]), [list(row.values()) for row in rows])
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
