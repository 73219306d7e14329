"""Checking every trial, and then running those that are not finished, one after the other."""

import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rlcore.commands.sweep.folder import SweepFolder
from rlcore.commands.sweep.isolation import run_isolated
from rlcore.commands.sweep.ranking import Ranking
from rlcore.commands.sweep.space import Choice, Space
from rlcore.commands.sweep.trials import Trial, check_trials, label_of, short_hash, train_trial
from rlcore.config.load import load_recipe, to_yaml
from rlcore.config.schema import Recipe
from rlcore.core.errors import RunError, UserError, blamed_on
from rlcore.core.files import expanded
from rlcore.core.stop import OUT_OF_TIME, Stopped
from rlcore.core.urls import without_passwords
from rlcore.monitor.console import printable, say, warn

_INTERRUPTED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_AGAIN = "the same command continues the sweep"


def sweep(
    recipe: str, overrides: Sequence[str], count: int | None, seed: int, metric: str | None, goal: str | None
) -> None:
    space = Space.of(overrides)
    trials = _trials(recipe, space, space.choices(count, seed))
    ranking = Ranking.of(metric, goal, [trial.recipe for trial in trials])
    folder = SweepFolder.at(_path(recipe, space, trials[0].recipe))
    trials = [_in_folder(trial, folder) for trial in trials]
    for trial in trials:
        folder.check_unchanged(trial)
    waiting = [trial for trial in trials if not folder.is_finished(trial)]
    say(f"sweep   {len(trials)} trials, of which {len(trials) - len(waiting)} are finished, in {folder.path}")
    finished = [trial for trial in trials if trial not in waiting]
    if changed := sorted({name for trial in finished for name in folder.changed_files(trial)}):
        message = f"{', '.join(changed)} changed after some trials had finished"
        if waiting and not all(trial.recipe.run.allow_changes for trial in waiting):
            raise UserError(f"{message}. For a new sweep, set another run.dir; to go on, add run.allow_changes=true")
        warn(f"{message}, and their results are of the earlier files")
    if waiting and (status := run_isolated(partial(check_trials, waiting)).status):
        raise SystemExit(status)  # it has said why
    with folder.claimed():
        try:
            _run_each(waiting, trials, folder, ranking)
        finally:
            ranking.report(trials, folder)
    _conclude(trials, folder, ranking)


def _trials(recipe: str, space: Space, choices: list[Choice]) -> list[Trial]:
    def trial_of(choice: Choice) -> Trial:
        shown = {key: without_passwords(value) for key, value in choice.items()}
        with blamed_on(f"the trial {label_of(shown)}"):
            return Trial(shown, load_recipe(recipe, space.overrides(choice)))

    for choice in space.ends_of_ranges(choices[0]):
        trial_of(choice)
    by_recipe: dict[str, Trial] = {}
    for trial in map(trial_of, choices):
        if (twin := by_recipe.setdefault(to_yaml(trial.recipe), trial)) is not trial:
            raise UserError(f"the trials {twin.label} and {trial.label} have the same recipe; drop one value")
    return list(by_recipe.values())


def _in_folder(trial: Trial, folder: SweepFolder) -> Trial:
    values, wandb = {"run.dir": str(folder.path_for(trial))}, trial.recipe.log.wandb
    if wandb.project and not wandb.group:
        values["log.wandb.group"] = folder.path.name
    return Trial(trial.choice, trial.recipe.with_values(values))


def _path(recipe: str, space: Space, first: Recipe) -> Path:
    """The default follows from the recipe's name, the swept keys and the fixed values, so a sweep finds it again."""
    # A refused sweep goes on with run.allow_changes, so that key must not lead to another folder.
    fixed = [(key, values) for key, values in space.settings if key not in (*space.swept, "run.allow_changes")]
    name = f"runs/{Path(recipe).stem}-sweep-{short_hash((sorted(space.swept), sorted(map(str, fixed))))}"
    return expanded(first.run.dir or name).absolute()


def _run_each(waiting: list[Trial], trials: list[Trial], folder: SweepFolder, ranking: Ranking) -> None:
    for trial in waiting:
        say(printable(f"\ntrial   {trials.index(trial) + 1} of {len(trials)}: {trial.label}"))
        folder.begin(trial)
        status, error = run_isolated(partial(train_trial, trial))
        is_stopped = status in (*_INTERRUPTED, OUT_OF_TIME)
        folder.note(trial, state="stopped" if is_stopped else "failed" if status else "finished", error=error)
        if status in _INTERRUPTED or (status == OUT_OF_TIME and not trial.recipe.run.max_minutes):  # Slurm's limit
            raise Stopped(status, _AGAIN)
        if not status and trial is waiting[0] and (message := ranking.misspelling([trial])):
            warn(f"{message} The sweep goes on; to rank its trials, run the same command again with a valid --metric")


def _conclude(trials: list[Trial], folder: SweepFolder, ranking: Ranking) -> None:
    states = [folder.record_of(trial).get("state") for trial in trials]
    if failed := states.count("failed"):
        raise RunError(f"{failed} of {len(trials)} trials have failed; the same command tries them again")
    if message := ranking.misspelling(trials):
        raise UserError(message)
    if "stopped" in states:
        raise Stopped(OUT_OF_TIME, _AGAIN)
