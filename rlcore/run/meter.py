"""How long each part of a step takes, how fast that is, and the traces of `run.profile_steps`."""

import time
from collections.abc import Collection
from pathlib import Path

from rlcore.core.files import writing
from rlcore.core.workers import Worker
from rlcore.monitor.console import say
from rlcore.monitor.metrics import Metrics, Stopwatch
from rlcore.run.learner import Learner
from rlcore.run.runtime import Runtime


class StepMeter:
    def __init__(self, runtime: Runtime, learner: Learner, traced_steps: Collection[int], traces: Path) -> None:
        self._runtime, self._learner, self._traced_steps, self._traces = runtime, learner, traced_steps, traces
        self.clock = Stopwatch()  # it also runs between steps: a sync for an evaluation spares the next step its own

    def begin(self, step: int) -> None:
        if step in self._traced_steps:
            with writing(folder := self._traces / f"step_{step}"):
                folder.mkdir(parents=True, exist_ok=True)
            self._runtime.pause_engines()
            self._runtime.workers.call_all(Worker.start_trace).result()
        self._began = time.perf_counter() - self.clock.metrics["time/weight_sync"]
        self._flops, self._generating_seconds = self._learner.flops, self._runtime.generating_seconds

    def end(self, step: int, tokens: int) -> Metrics:
        """`tokens` are those of all groups that the step has drawn."""
        seconds, runtime = time.perf_counter() - self._began, self._runtime
        metrics = {"time/step": seconds, "time/update": 0.0} | self.clock.metrics
        self.clock = Stopwatch()
        if runtime.rollouts:
            metrics["time/engine_wait"] = max(0.0, seconds - (runtime.generating_seconds - self._generating_seconds))
        metrics["perf/tokens_per_second"] = tokens / seconds
        if metrics["time/update"]:
            flops = self._learner.flops - self._flops
            metrics["perf/mfu"] = flops / metrics["time/update"] / self._learner.peak_flops
        metrics["perf/peak_memory_gib"] = runtime.peak_memory() / 2**30
        if step in self._traced_steps:
            runtime.pause_engines()
            runtime.workers.call_all(Worker.save_trace, folder := self._traces / f"step_{step}").result()
            say(f"traced  {folder}")
        return metrics
