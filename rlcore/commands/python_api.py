"""`rlcore.train`, `rlcore.evaluate` and `rlcore.session`, and what they return."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlcore.config.compose import Override, Source, escape
from rlcore.config.load import load_recipe
from rlcore.config.schema import Recipe
from rlcore.core.errors import RunError, UserError
from rlcore.core.imports import heavy_imports
from rlcore.core.stop import OUT_OF_TIME, Stopped
from rlcore.core.user_code import Pickled
from rlcore.monitor.diagnosis.finding import Finding

if TYPE_CHECKING:
    from rlcore.run.session import Session


@dataclass(frozen=True)
class TrainResult:
    """A run, as its folder has it. `evaluate` takes it as a target."""

    run_dir: Path
    """The run's folder."""
    finished: bool
    """False if a time limit has stopped it; the same call then continues it."""
    step: int
    """The last finished step."""
    model: Path | None
    """The trained Hugging Face folder, once the run is finished."""
    findings: tuple[Finding, ...]
    """The doctor's warning signs, the likeliest cause first."""
    metrics: dict[int, dict[str, float | None]] = field(repr=False)
    """By step; 0 is the evaluation before training."""

    def series(self, name: str) -> dict[int, float]:
        """One metric by step, for the steps that have it."""
        values = {step: row.get(name) for step, row in self.metrics.items()}
        return {step: value for step, value in values.items() if value is not None}


@dataclass(frozen=True)
class SetScore:
    """One model on one set."""

    model: str
    """Its label, such as `start`, `step_100` or `final`."""
    set: str
    """The set's name."""
    metrics: dict[str, float | None]
    """Such as `reward`, `accuracy` and `pass@1`."""
    sources: dict[str, dict[str, float | None]]
    """The same for each `data_source`, if there are several."""


@dataclass(frozen=True)
class EvalResult:
    """The scores of each model on each set."""

    output_dir: Path
    """It holds `results.json` and the samples."""
    scores: tuple[SetScore, ...]
    """In the order of the models."""

    def score(self, set: str | None = None, model: str | None = None) -> SetScore:
        """That of one set and model. Where there is only one of either, it need not be named."""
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
    reward: Callable[..., Any] | None = None,
) -> TrainResult:
    """Train, or resume, as `rlcore train` does.

    :param recipe: a YAML file, a shipped name, or a dict like such a file.
    :param overrides: a dict by dotted keys, or `key=value` texts.
    :param reward: a reward function, in place of `reward.name`.
    :raises UserError: for a mistake in the recipe, the data or the model.
    :raises RunError: if the run cannot go on.
    """
    with heavy_imports():
        from rlcore.cluster import launch
        from rlcore.run.train import train as run

    def work() -> TrainResult:
        with _loaded(recipe, overrides, reward) as (loaded, name):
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
    reward: Callable[..., Any] | None = None,
) -> Iterator["Session"]:
    """Start or resume a run, for a loop of your own: `with rlcore.session(recipe) as s:`.

    The arguments and the errors are those of `train`. Leaving the block saves a checkpoint, and ends the workers.
    """
    with heavy_imports():
        from rlcore.cluster import launch
        from rlcore.run.train import claimed_run

    try:
        with launch.program_on_rank_0(), _loaded(recipe, overrides, reward) as loaded, claimed_run(*loaded) as run:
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
    reward: Callable[..., Any] | None = None,
) -> EvalResult:
    """Evaluate as `rlcore eval` does.

    :param target: a run or its folder, a checkpoint, a recipe, or a model.
    :param overrides: as for `train`.
    :param checkpoints: steps, `start`, `best`, `final`, `all`, or paths.
    :param output: a new or empty folder; by default, one under `evals/`.
    :param reward: as for `train`. A run that was given one needs it again.
    """
    with heavy_imports():
        from rlcore.cluster import launch
        from rlcore.commands.evaluate import Target
        from rlcore.commands.evaluate import evaluate as run

    def work() -> EvalResult:
        source = _source(target.run_dir if isinstance(target, TrainResult) else target)
        with _as_reference(reward) as reference:
            found = Target.of(source, _overrides(overrides, reference))
            if reference:
                found = replace(found, recipe=found.recipe.with_values({"reward.name": reference}))
            folder = run(found, [str(_plain(each)) for each in _several(checkpoints)], _plain(output))
        scores = (
            SetScore(model, name, result["metrics"], result["sources"])
            for model, own in folder.results.items()
            for name, result in own["sets"].items()
        )
        return EvalResult(folder.path, tuple(scores))

    return launch.on_the_controller(work)


@contextmanager
def _loaded(recipe: Any, overrides: Any, reward: Callable[..., Any] | None) -> Iterator[tuple[Recipe, str]]:
    """The recipe with its `run.dir` chosen, and its name."""
    from rlcore.run.folder import path_of

    source = _source(recipe)
    with _as_reference(reward) as reference:
        loaded = load_recipe(source, _overrides(overrides, reference))
        name = Path(source).stem if isinstance(source, str) else "recipe"
        chosen = {"reward.name": reference or loaded.reward.name, "run.dir": str(path_of(loaded.run.dir, name))}
        yield loaded.with_values(chosen), name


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


@contextmanager
def _as_reference(reward: Callable[..., Any] | None) -> Iterator[Pickled | None]:
    if reward is not None and not callable(reward):
        raise UserError(f"reward={reward!r:.80} must be a function; a name goes into the override reward.name")
    with tempfile.TemporaryDirectory(prefix="rlcore-reward-") as folder:
        yield None if reward is None else Pickled.of(reward, Path(folder, "reward.pickle"))


def _source(recipe: Any) -> Source:
    if not isinstance(plain := _plain(recipe), str | dict):
        raise UserError(f"{recipe!r:.80} is no recipe; give a file, a shipped name or a dict")
    return plain if isinstance(plain, str) else dict(escape(plain))


def _overrides(given: Any, reward: str | None) -> list[Override]:
    own: list[Override] = list(_plain(given).items()) if isinstance(given, Mapping) else _several(given)
    for each in () if isinstance(given, Mapping) else own:
        if not isinstance(each, str):
            raise UserError(f"the override {each!r:.80} must be text of the form key=value; or pass them all as a dict")
    return own + ([("reward.name", str(reward))] if reward else [])


def _several(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | int | os.PathLike) else list(items)


def _plain(value: Any) -> Any:
    """As YAML would give it."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if not isinstance(value, str | int | float | os.PathLike | None):
        advice = "; pass a reward function as `reward=`, and name others as file.py:function" * callable(value)
        raise UserError(f"a recipe cannot hold {value!r:.80}{advice}")
    return os.fspath(value) if isinstance(value, os.PathLike) else value
