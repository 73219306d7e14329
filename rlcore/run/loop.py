"""The one training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from rlcore.checkpoints.saving import Checkpoints
from rlcore.core.errors import SourceFailed
from rlcore.core.stop import Stopped, StopRequest
from rlcore.monitor.console import StepDisplay, step_display
from rlcore.monitor.metrics import Metrics, Stopwatch, token_count
from rlcore.rollout.failures import Floors
from rlcore.rollout.source import Demand, State
from rlcore.run.evaluation import Evaluator
from rlcore.run.folder import RunFolder
from rlcore.run.learner import Learner
from rlcore.run.log import RunLog
from rlcore.run.phases import Phase
from rlcore.run.profiling import Profiler

_STOPPING = "stopping after a save; Ctrl-C now exits without one"


@dataclass
class Loop:
    """Work is abandoned only outside an update, so the ranks always hold the last finished step."""

    phases: Sequence[Phase]
    learner: Learner
    evaluator: Evaluator
    floors: Floors
    checkpoints: Checkpoints
    folder: RunFolder
    log: RunLog
    stop: StopRequest
    profiler: Profiler

    def __post_init__(self) -> None:
        self._ends = list(accumulate(phase.steps for phase in self.phases))
        self._progress = self._progress_at(0)  # of the last finished step: a rollout moves its source on at once

    def restore(self, progress: State) -> None:
        self.learner.restore(progress["learner"])
        self.floors.restore(progress.get("floors", {}))
        for phase, state in zip(self.phases, progress["phases"], strict=True):
            phase.restore(state)
        self._progress = self._progress_at(progress["step"])

    def run(self) -> None:
        first, last = self._progress["step"], self._ends[-1]
        with step_display(last) as display, self.stop.deferring_signals(_STOPPING):
            try:
                self._take_up(first, display)
                for step in range(first + 1, last + 1):
                    with self.profiler.of_step(step):
                        metrics = self._train(step)
                    self._conclude(step, metrics, display)
                    self.checkpoints.save_if_due(self._progress)
            except SourceFailed:  # a judge or a database that is down costs no training
                self._save()
                raise
            except Stopped as stop:
                self._save()
                newest = self.checkpoints.newest()
                outcome = f"a run with run.dir={self.folder.path} continues from step {self._progress['step']}"
                is_saved = self.checkpoints.config.enabled and newest is not None
                progressed = is_saved and self._progress["step"] > first
                raise Stopped(stop.status, outcome if is_saved else "", made_progress=progressed) from None
            self._save()
            self.folder.mark(finished_at=last)

    def _take_up(self, step: int, display: StepDisplay) -> None:
        """Do what the step that the run starts from still owes. For step 0, that is the first evaluation."""
        if step == self._ends[-1]:
            self._save_final()
        self.learner.sync_weights(version=step)
        if step not in self.log.evaluations:
            self._conclude(step, {}, display)
        self.checkpoints.prune()

    def _train(self, step: int) -> Metrics:
        phase, end = next((phase, end) for phase, end in zip(self.phases, self._ends, strict=True) if step <= end)
        own_step, version, clock = step - end + phase.steps, step - 1, Stopwatch()
        self.stop.check()
        self.checkpoints.commit_if_written()
        generated = self.learner.generating_seconds
        with clock("step"):
            with clock("trainer_wait"):
                taken = phase.source.take(Demand(phase.train.prompts_per_step, version, end - step), clock)
            self.stop.check()
            self.log.write_samples(step, taken.drawn)
            flops = self.learner.flops
            with clock("update"):
                batch, metrics = phase.batch(taken.groups, own_step, version)
                metrics |= self.learner.update(batch, phase.update(own_step), taken.witnesses)
        if step == self._ends[-1]:  # before anything else can fail
            self._save_final()
        elif step == end:
            self.learner.start_afresh()
        self._progress = self._progress_at(step)
        with clock("step"), clock("weight_sync"):
            self.learner.sync_weights(version=step)
        metrics |= taken.metrics | clock.metrics
        if self.learner.engines:
            metrics["time/engine_wait"] = max(0, metrics["time/step"] - (self.learner.generating_seconds - generated))
        metrics["perf/tokens_per_second"] = token_count(taken.drawn) / metrics["time/step"]
        if self.learner.trains:
            metrics["perf/mfu"] = (self.learner.flops - flops) / metrics["time/update"] / self.learner.peak_flops
        metrics["perf/peak_memory_gib"] = self.learner.peak_memory_gib
        return metrics

    def _conclude(self, step: int, metrics: Metrics, display: StepDisplay) -> None:
        """Evaluate if that is due, and report. An evaluation that is abandoned is made up for by the next start."""
        try:
            if step in (0, *self._ends) or self.evaluator.is_due(step):
                metrics |= self.evaluator.run(step)
                self._progress = self._progress | {"floors": self.floors.state()}  # held-out sets have theirs too
        finally:
            if metrics:
                self.log.write_metrics(step, metrics)
                display.show(step, metrics)
        self.checkpoints.check_best_metric(step)

    def _save(self) -> None:
        self.checkpoints.begin(self._progress)
        self.checkpoints.commit()

    def _save_final(self) -> None:
        if self.learner.trains:
            with self.folder.replacing_final() as new:
                self.learner.save_policy(new)

    def _progress_at(self, step: int) -> State:
        phases = [phase.state() for phase in self.phases]
        return {"step": step, "learner": self.learner.state(), "phases": phases, "floors": self.floors.state()}
