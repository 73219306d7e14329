"""The one training loop."""

from collections.abc import Sequence

from rlcore.controller.evaluation import Evaluator
from rlcore.controller.learner import Learner
from rlcore.controller.phases import Phase
from rlcore.controller.run_folder import RunFolder
from rlcore.monitor.console import step_display
from rlcore.monitor.metrics import Metrics, Stopwatch, token_count


def run_loop(phases: Sequence[Phase], learner: Learner, evaluator: Evaluator, folder: RunFolder) -> None:
    plan = [(phase, own_step) for phase in phases for own_step in range(1, phase.steps + 1)]
    with step_display(len(plan)) as display:

        def report(step: int, metrics: Metrics) -> None:
            folder.write_metrics(step, metrics)
            display.show(step, metrics)

        learner.sync_weights(version=0)
        if evaluator.sets:
            report(0, evaluator.run(0))

        for step, (phase, own_step) in enumerate(plan, start=1):
            clock, ends_phase = Stopwatch(), own_step == phase.steps
            with clock("step"):
                taken = phase.source.take(phase.train.prompts_per_step, clock)
                folder.write_samples(step, taken.drawn)
                with clock("update"):
                    batch, metrics = phase.batch(taken.groups, own_step)
                    metrics |= learner.update(batch, phase.update(own_step))
            if step == len(plan):  # before anything else can fail
                learner.save_policy(folder.final)
            elif ends_phase:
                learner.start_afresh()
            with clock("step"), clock("weight_sync"):
                learner.sync_weights(version=step)
            metrics |= taken.metrics | clock.metrics
            metrics["perf/tokens_per_second"] = token_count(taken.drawn) / metrics["time/step"]
            metrics["perf/peak_memory_gib"] = learner.peak_memory_gib()
            if ends_phase or evaluator.is_due(step):
                metrics |= evaluator.run(step)
            report(step, metrics)
