"""`rlcore.train`, `rlcore.evaluate` and `rlcore.session`, and what they return."""

import os
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlcore.commands.python_arguments import Arguments, several
from rlcore.config.load import load_recipe
from rlcore.config.schema import Recipe
from rlcore.core.errors import RunError, UserError
from rlcore.core.function_objects import Function
from rlcore.core.imports import heavy_imports
from rlcore.core.stop import OUT_OF_TIME, Stopped
from rlcore.monitor.diagnosis.finding import Finding

if TYPE_CHECKING:
    from rlcore.run.session import Session


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns, read from the run's folder. You can pass it to `evaluate`."""

    run_dir: Path
    """The run's folder."""
    finished: bool
    """False if a time limit has stopped the run. Make the same call again to continue it."""
    step: int
    """The last finished step."""
    model: Path | None
    """The folder of the trained Hugging Face model; None until the run is finished."""
    findings: tuple[Finding, ...]
    """The warning signs that `rlcore doctor` reports, with the likeliest cause first."""
    metrics: dict[int, dict[str, float | None]] = field(repr=False)
    """Each step's metrics, by the step's number. Step 0 is the evaluation before training."""

    def series(self, name: str) -> dict[int, float]:
        """One metric as `{step: value}`, for the steps that have logged it."""
        values = {step: row.get(name) for step, row in self.metrics.items()}
        return {step: value for step, value in values.items() if value is not None}


@dataclass(frozen=True)
class SetScore:
    """The scores of one model on one data set."""

    model: str
    """The model's label, such as `start`, `step_100` or `final`."""
    set: str
    """The set's name."""
    metrics: dict[str, float | None]
    """The metrics by name, such as `reward`, `accuracy` and `pass@1`."""
    sources: dict[str, dict[str, float | None]]
    """The same metrics for each `data_source` in the set, if it has several."""


@dataclass(frozen=True)
class EvalResult:
    """What `evaluate` returns: the scores of each model on each set."""

    output_dir: Path
    """The folder with `results.json` and the samples."""
    scores: tuple[SetScore, ...]
    """One entry for each model and set, in the order of the models."""

    def score(self, set: str | None = None, model: str | None = None) -> SetScore:
        """The scores of one model on one set. You may leave out `set` or `model` if there is only one."""
        found = [each for each in self.scores if set in (None, each.set) and model in (None, each.model)]
        if len(found) != 1:
            known = "; ".join(f"set={each.set!r}, model={each.model!r}" for each in self.scores)
            raise LookupError(f"{len(found)} scores match; name one of: {known}")
        return found[0]


__all__ = ["EvalResult", "Finding", "RunError", "SetScore", "TrainResult", "UserError", "evaluate", "session", "train"]


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    reward: Function | None = None,
    workflow: Function | None = None,
    estimator: Function | None = None,
    loss: Function | None = None,
    statistics: Function | None = None,
    filter: Function | None = None,
) -> TrainResult:
    """Train a model, or resume a run, as `rlcore train` does.

    :param recipe: the path of a YAML file, the name of a shipped recipe, or a dict with the contents of such a file.
    :param overrides: a dict such as `{"train.steps": 12}`, or a list such as `["train.steps=12"]`. In a dict, you can
        pass a function wherever a recipe would have `file.py:function`.
    :param reward: a reward function, in place of `reward.name`.
    :param workflow: a workflow, in place of `workflow.name`.
    :param estimator: an advantage estimator, in place of `algorithm.advantage`.
    :param loss: a policy loss, in place of `algorithm.loss`.
    :param statistics: a function of the whole batch whose results the loss gets, in place of `algorithm.statistics`.
    :param filter: a filter on groups, in place of `algorithm.dynamic_sampling.filter`. It switches dynamic sampling on.
    :raises UserError: for a mistake in the recipe, the data or the model.
    :raises RunError: if the run cannot go on.
    """
    with heavy_imports():
        from rlcore.cluster import launch
        from rlcore.run.train import train as run

    functions = dict(
        reward=reward, workflow=workflow, estimator=estimator, loss=loss, statistics=statistics, filter=filter
    )

    def work() -> TrainResult:
        with _loaded(recipe, overrides, functions) as (loaded, name):
            try:
                run(loaded, name)
            except Stopped as stop:
                if stop.status != OUT_OF_TIME:
                    raise _as_pythons_own(stop) from None
        return _result_in(Path(str(loaded.run.dir)))

    return launch.on_the_controller(work)


@contextmanager
def session(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    reward: Function | None = None,
    workflow: Function | None = None,
    estimator: Function | None = None,
    loss: Function | None = None,
    statistics: Function | None = None,
    filter: Function | None = None,
) -> Iterator["Session"]:
    """Start or resume a run for a loop of your own: `with rlcore.session(recipe) as s:`.

    It takes the same arguments as `train`, and raises the same errors. Leaving the block saves a checkpoint, unless
    your own code has raised an exception, and ends the workers.
    """
    with heavy_imports():
        from rlcore.cluster import launch
        from rlcore.run.train import claimed_run

    functions = dict(
        reward=reward, workflow=workflow, estimator=estimator, loss=loss, statistics=statistics, filter=filter
    )

    try:
        with launch.program_on_rank_0(), _loaded(recipe, overrides, functions) as loaded, claimed_run(*loaded) as run:
            if start := run.find_start():
                with run.session(start) as opened:
                    yield opened
    except Stopped as stop:
        raise _as_pythons_own(stop) from None
    if not start:  # only now, when the ranks are ready for another session
        raise UserError(f"{run.folder.path} is finished; raise train.steps, or set a new run.dir")


def evaluate(
    target: TrainResult | str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    checkpoints: Iterable[int | str | os.PathLike[str]] = (),
    output: str | os.PathLike[str] | None = None,
    reward: Function | None = None,
    workflow: Function | None = None,
) -> EvalResult:
    """Evaluate a model, or the checkpoints of a run, as `rlcore eval` does.

    :param target: the result of `train`, a run's folder, a checkpoint, a recipe or a model.
    :param overrides: changes to the recipe, in the same forms as for `train`.
    :param checkpoints: which of a run's models to evaluate: step numbers, `start`, `best`, `final`, `all`, or paths.
    :param output: a new or empty folder for the results; by default, one under `evals/`.
    :param reward: a reward function. If you passed one to `train`, pass it here again.
    :param workflow: a workflow. If you passed one to `train`, pass it here again.
    """
    with heavy_imports():
        from rlcore.cluster import launch
        from rlcore.commands.evaluate import Target
        from rlcore.commands.evaluate import evaluate as run

    def work() -> EvalResult:
        source = target.run_dir if isinstance(target, TrainResult) else target
        given = Arguments(source, overrides, dict(reward=reward, workflow=workflow))
        with given.loading():
            found = Target.of(given.source, given.overrides)
        with given.with_functions(found.recipe) as recipe:
            wanted = [str(each) for each in several(checkpoints)]
            folder = run(replace(found, recipe=recipe), wanted, None if output is None else os.fspath(output))
        scores = (
            SetScore(model, name, result["metrics"], result["sources"])
            for model, own in folder.results.items()
            for name, result in own["sets"].items()
        )
        return EvalResult(folder.path, tuple(scores))

    return launch.on_the_controller(work)


@contextmanager
def _loaded(recipe: Any, overrides: Any, functions: Mapping[str, Function | None]) -> Iterator[tuple[Recipe, str]]:
    """The recipe with its functions and its `run.dir`, and its name."""
    from rlcore.run.folder import path_of

    given = Arguments(recipe, overrides, functions)
    with given.loading():
        loaded = load_recipe(given.source, given.overrides)
    name = Path(given.source).stem if isinstance(given.source, str) else "recipe"
    with given.with_functions(loaded) as loaded:
        yield loaded.with_values({"run.dir": str(path_of(loaded.run.dir, name))}), name


def _as_pythons_own(stop: Stopped) -> BaseException:
    """The run has saved, and now the signal is the program's."""
    if stop.status == 128 + signal.SIGINT:
        return KeyboardInterrupt(str(stop))
    print(stop, file=sys.stderr, flush=True)
    return SystemExit(stop.status)


def _result_in(path: Path) -> TrainResult:
    from rlcore.commands.doctor import diagnose
    from rlcore.run.folder import RunFolder
    from rlcore.run.log import read_metrics

    folder, metrics = RunFolder(path), {row.pop("step"): row for row in read_metrics(path).rows}
    finished = bool(metrics and folder.finished_at)
    findings = tuple(diagnose(path).findings) if metrics else ()
    model = folder.final if finished and folder.final.is_dir() else None
    return TrainResult(path, finished, max(metrics, default=0), model, findings, metrics)
