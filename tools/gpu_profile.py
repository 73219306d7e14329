"""Where a GPU's time goes, by kernel."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

_SHOWN = 24


def print_profile(work: Callable[[], object], updates: int) -> None:
    """`work` makes that many updates. The host is not traced, because that would slow it and leave the GPU idle."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    times, launches = Counter[str](), Counter[str]()
    for event in trace.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times[event.name()] += event.duration_ns()
            launches[event.name()] += 1
    total = times.total()
    print(
        f"  {launches.total() // updates:,} kernels an update keep the GPU busy {total / 1e9 / seconds:.0%} of the time"
    )
    for name, spent in times.most_common(_SHOWN):
        print(f"  {spent / total:6.1%}{spent / updates / 1e6:8.1f} ms{launches[name] // updates:7,} x {name[:150]}")
