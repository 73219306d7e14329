"""The one training loop."""

from rlcore.algorithms.registry import algorithm_for
from rlcore.algorithms.schedules import learning_rate
from rlcore.config.schema import Recipe
from rlcore.controller.evaluation import Evaluator
from rlcore.controller.learner import Learner
from rlcore.controller.run_folder import RunFolder
from rlcore.controller.source import Source
from rlcore.monitor.console import step_display
from rlcore.monitor.metrics import Metrics, Stopwatch, rollout_metrics, token_count


def run_loop(
    recipe: Recipe, steps: int, source: Source, learner: Learner, evaluator: Evaluator, folder: RunFolder
) -> None:
    algorithm = algorithm_for(recipe.algorithm)
    with step_display(steps) as display:

        def report(step: int, metrics: Metrics) -> None:
            folder.write_metrics(step, metrics)
            display.show(step, metrics)

        learner.sync_weights(version=0)
        if evaluator.sets:
            report(0, evaluator.run(0))

        for step in range(1, steps + 1):
            clock = Stopwatch()
            with clock("step"):
                groups = source.take(recipe.train.prompts_per_step, clock)
                folder.write_samples(step, groups)
                with clock("update"):
                    batch = algorithm.advantages(groups)
                    metrics = learner.update(batch, learning_rate(recipe.optim, step, steps))
            if step == steps:  # before anything else can fail
                learner.save_policy(folder.final)
            with clock("step"), clock("weight_sync"):
                learner.sync_weights(version=step)
            metrics |= rollout_metrics(groups) | clock.metrics
            metrics["perf/tokens_per_second"] = token_count(groups) / metrics["time/step"]
            metrics["perf/peak_memory_gib"] = learner.peak_memory_gib()
            if evaluator.is_due(step, steps):
                metrics |= evaluator.run(step)
            report(step, metrics)
