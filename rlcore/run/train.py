"""`rlcore train`: where the controller's side and the workers' side meet."""

import math
import time
from dataclasses import replace
from itertools import count

from rlcore.checkpoints.contents import CheckpointContents
from rlcore.cluster.launcher import Launcher
from rlcore.config.load import to_saved_yaml
from rlcore.config.schema import Recipe
from rlcore.config.schema.running import RunConfig
from rlcore.core import scheduler
from rlcore.core.errors import RankFailure, RunError
from rlcore.core.files import NotWritten
from rlcore.core.stop import StopRequest
from rlcore.families.slice_map import SliceMap
from rlcore.formats.checkpoint import by_step
from rlcore.monitor.console import say, warn
from rlcore.run import identity
from rlcore.run.attempt import Attempt
from rlcore.run.folder import RunFolder, claim, path_of
from rlcore.run.resolve import ResolvedRun, resolve_run, worker_setup
from rlcore.run.resume import find_start
from rlcore.run.summary import method, sizes


def train(recipe: Recipe, name: str, launcher: Launcher | None = None) -> RunFolder:
    """`name` goes into the default `run.dir`. Without a `launcher`, the run opens the recipe's."""
    path, stop = path_of(recipe.run.dir, name), StopRequest(_time_to_stop(recipe.run))
    with resolve_run(recipe, path, stop, launcher) as run:
        recipe, contents = run.placed.recipe, _contents(run)
        summary = [method(recipe, run.algorithm), *run.placed.summary, *sizes(recipe, run.data, run.store)]
        with claim(path) as folder:
            _run_with_restarts(Attempt(run, contents, folder, stop), [*summary, f"folder  {path}"])
    return folder


def _run_with_restarts(attempt: Attempt, summary: list[str]) -> None:
    recipe = attempt.run.placed.recipe
    limit = recipe.run.max_restarts if attempt.run.launcher.restarts_ranks and recipe.checkpoint.enabled else 0
    for restarts in count():
        start = find_start(attempt.folder, attempt.contents)
        if start is None:
            return say("This run is finished; a higher train.steps extends it.")
        if not restarts:
            say("\n".join(summary))
        if start.checkpoint:
            say(f"resume  after step {start.step}, from {start.checkpoint.folder}")
        elif attempt.folder.has_results:
            warn("this run has no checkpoint yet, so it starts again from the beginning")
        try:
            return attempt.go_on_from(start)
        except NotWritten as error:
            if saved := by_step(attempt.folder.path):
                remedy = "free some space or mend the disk, and the run continues from it"
                raise RunError(f"{error}\n{saved[max(saved)]} is intact: {remedy}") from None
            raise
        except RankFailure as failure:
            if restarts == limit or attempt.stop.status:
                raise
            warn(f"{failure}\nThe workers start anew: restart {restarts + 1} of run.max_restarts={limit}.")


def _time_to_stop(config: RunConfig) -> float:
    limit = time.time() + 60 * (config.max_minutes or math.inf)
    return min(limit, scheduler.time_to_stop(60 * config.margin_minutes))


def _contents(run: ResolvedRun) -> CheckpointContents:
    placed, data, store = run.placed, run.data, run.store
    setup = replace(worker_setup(placed, data.longest_sequence), code=run.code)
    fingerprints = data.fingerprints() | identity.fingerprints(placed.recipe, run.code, placed.models, data)
    for role, source in setup.sources.items():
        if (key := placed.models[role].key) not in fingerprints:
            fingerprints[key] = source.weights.fingerprint(SliceMap.of(source.architecture))
    if store:
        store.create(fingerprints["model.path"])
        fingerprints["buffer.store"] = str(store.id)
    return CheckpointContents(setup, to_saved_yaml(placed.recipe), fingerprints)
