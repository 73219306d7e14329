"""All that a run reads and checks before it fetches weights or writes to its folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rlcore.algorithms.checks import checked_algorithm
from rlcore.algorithms.registry import Algorithm
from rlcore.api.data_warnings import warn_of_data
from rlcore.api.experience import check_store_suffices, open_store, replay_queue
from rlcore.api.identity import snapshot_code
from rlcore.api.launch import launcher_for, unused_gpus
from rlcore.api.model_files import keep_starting_checkpoints
from rlcore.api.preflight import PlacedModels, check_critic_context, place_models, with_absolute_paths
from rlcore.api.revisions import with_commits, with_date
from rlcore.api.run_data import DataReader, RunData, reward_pool
from rlcore.api.summary import settle_length
from rlcore.buffer.replay import ReplayQueue
from rlcore.buffer.store import Store
from rlcore.cluster.launcher import Launcher
from rlcore.config.schema import Recipe
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.stop import StopRequest
from rlcore.formats.checkpoint import by_step
from rlcore.monitor.console import warn
from rlcore.monitor.loggers.fan_out import Makers, logger_makers


@dataclass(frozen=True)
class Prepared:
    launcher: Launcher
    placed: PlacedModels
    algorithm: Algorithm
    data: RunData
    store: Store | None
    replay: ReplayQueue | None  # empty; each attempt takes a copy
    loggers: Makers
    code: CodeSnapshot


@contextmanager
def prepared(
    recipe: Recipe, path: Path, stop: StopRequest, open_launcher: Launcher | None = None
) -> Iterator[Prepared]:
    """`path` is the run's folder."""
    recipe = with_date(with_absolute_paths(recipe), path)
    code = snapshot_code(recipe)
    launching = nullcontext(open_launcher) if open_launcher else launcher_for(recipe, stop)
    with launching as launcher, reward_pool(recipe, stop.check, code) as pool:
        if not open_launcher and (reason := unused_gpus(recipe, launcher)):
            warn(f"this run is on CPUs: {reason}")
        algorithm = checked_algorithm(recipe)
        placed = place_models(with_commits(recipe, algorithm.roles, path), algorithm.roles, launcher)
        recipe = placed.recipe
        keep_starting_checkpoints(placed.models)
        replay, loggers = replay_queue(recipe), logger_makers(recipe.log)
        store = open_store(recipe, placed.models, stop.check)
        data = DataReader(recipe, placed.models["policy"], pool).read()
        warn_of_data(data)
        settle_length(recipe, data, store)
        if store and recipe.run.mode == "train" and not by_step(path):
            check_store_suffices(recipe, store)
        check_critic_context(placed, data.longest_trained)
        yield Prepared(launcher, placed, algorithm, data, store, replay, loggers, code)
