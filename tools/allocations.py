"""Measuring PyTorch's CPU allocations."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_allocated(work: Callable[[], object]) -> int:
    """The most bytes that `work` holds at once, beyond what was allocated before it."""
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler would announce each start
    gc.collect()  # garbage of an earlier measurement would be freed during this one, and lower its peak
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    assert profiler.profiler and profiler.profiler.kineto_results
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))
