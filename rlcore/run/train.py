"""rlcore's own training loop, and all that surrounds a session: its start, its resume, and its restarts."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count

import yaml

from rlcore.buffer.records import read_groups
from rlcore.checkpoints.saving import CheckpointContents, Checkpoints
from rlcore.checkpoints.verifying import hasher_on
from rlcore.cluster.launch import Launcher
from rlcore.config.load import to_saved_yaml
from rlcore.config.schema import Recipe
from rlcore.config.schema.running import RunConfig
from rlcore.core import scheduler
from rlcore.core.errors import RankFailure, RunError, UserError
from rlcore.core.files import NotWritten
from rlcore.core.stop import StopRequest
from rlcore.core.urls import without_passwords
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.families.slice_map import SliceMap
from rlcore.formats.checkpoint import MANIFEST_FILE, by_step
from rlcore.monitor.console import say, step_display, warn
from rlcore.monitor.diagnosis.finding import Failure
from rlcore.monitor.diagnosis.watch import Watch
from rlcore.monitor.loggers import Loggers, RunInfo
from rlcore.rollout.remote_player import EpisodeWorker
from rlcore.run import identity
from rlcore.run.episode_workers import episode_workers
from rlcore.run.folder import RunFolder, claim, path_of
from rlcore.run.log import RunLog, last_metrics
from rlcore.run.relaunch import Launch
from rlcore.run.resolve import ResolvedRun, resolve_run, worker_setup
from rlcore.run.resume import Start, find_start, record_launch, record_start
from rlcore.run.runtime import running
from rlcore.run.session import Session
from rlcore.run.summary import method, sizes


def loop(s: Session) -> None:
    """Every algorithm takes this loop. It uses only the calls that a loop of your own would."""
    s.evaluate(if_due=True)
    for _ in s.steps:
        train_step(s)
        s.evaluate(if_due=True)
        s.save(if_due=True)


def train_step(s: Session) -> None:
    """A function of its own, so that a batch is freed before the next is sampled."""
    groups = s.generate()
    batch = s.batch(groups)
    for model in s.trained_models:
        for minibatch in s.minibatches(batch):
            s.forward_backward(minibatch, model)
            s.step()
    s.finish_step()


def train(recipe: Recipe, name: str, launcher: Launcher | None = None) -> RunFolder:
    """`name` goes into the default `run.dir`. Without a `launcher`, the run opens the recipe's.

    A restart is a resume: after a rank has failed, new ranks go on from the newest intact checkpoint.
    """
    with claimed_run(recipe, name, launcher) as run:
        launcher, recipe = run.resolved.launcher, run.resolved.recipe
        limit = recipe.run.max_restarts if launcher.restarts_ranks and recipe.checkpoint.enabled else 0
        for restarts in count():
            if not (start := run.find_start(is_first=not restarts)):
                say("This run is finished; a higher train.steps extends it.")
                break
            try:
                with run.session(start, has_own_loop=False) as session:
                    loop(session)
                break
            except RankFailure as failure:
                if restarts == limit or run.stop.status:
                    raise
                warn(f"{failure}\nRestarting the workers: restart {restarts + 1} of run.max_restarts={limit}.")
                launcher.end_ranks()
    return run.folder


@dataclass(frozen=True)
class ClaimedRun:
    """A resolved run whose folder this process holds."""

    resolved: ResolvedRun
    contents: CheckpointContents
    folder: RunFolder
    stop: StopRequest

    def find_start(self, *, is_first: bool = True) -> Start | None:
        """Also says where that is. None if the run is finished."""
        run, recipe = self.resolved, self.resolved.recipe
        start = find_start(
            self.folder, self.contents, hasher_on(run.launcher, run.placed.placement, recipe.parallel.threads)
        )
        if start and is_first:
            lines = [method(recipe, run.algorithm), *run.placed.summary, *sizes(recipe, run.data, run.store)]
            say("\n".join([*lines, f"folder  {self.folder.path}"]))
        if start and start.checkpoint:
            say(f"resume  after step {start.step}, from {start.checkpoint.folder}")
        elif start and self.folder.has_results:
            warn("this run has no checkpoint yet, so it starts again from the beginning")
        return start

    @contextmanager
    def session(self, start: Start, *, has_own_loop: bool = True) -> Iterator[Session]:
        """One life of the workers: from their start to the end of the loop, or to their failure."""
        run = self.resolved
        record_launch(self.folder, Launch.of_this_process(run.recipe, has_own_loop=has_own_loop), self.contents)
        with (
            self._noting_failure(start),
            episode_workers(run.placed, run.launcher, run.data, run.code, self.stop) as players,
            self._session(start, players) as session,
        ):
            yield session

    @contextmanager
    def _session(self, start: Start, players: list[EpisodeWorker]) -> Iterator[Session]:
        run, recipe, workers = self.resolved, self.resolved.recipe, self._start_workers(start)
        sites = run.placed.placement.sites
        self.folder.remove_leftovers()  # of ranks that have failed, and that are gone only now
        trained = [workers.subset(ranks) for ranks in {sites[role].ranks for role in self.contents.roles_at(0)}]
        progress = None
        if saved := start.checkpoint:
            roles = self.contents.roles_at(start.step)
            for call in [ranks.call_all(Worker.load_state, saved.folder, roles) for ranks in trained]:
                call.result()
            progress = read_groups(saved.progress, saved.folder)
        record_start(self.folder, start, self.contents.recipe_yaml)
        runs_ahead = recipe.rollout.max_staleness > 0 and recipe.trains
        with (
            self._logging(start) as log,
            self.stop.deferring_signals("stopping after a save; press Ctrl-C again to exit without one"),
            running(run.placed, workers, players, self.stop, runs_ahead=runs_ahead) as runtime,
        ):
            checkpoints = Checkpoints(recipe.checkpoint, self.folder.path, trained, self.contents, log)
            session = Session(run, runtime, self.folder, log, checkpoints, self.stop)
            with session.continuing(progress):
                del progress  # the session has taken over its groups
                yield session

    def _start_workers(self, start: Start) -> WorkerGroup:
        setup = self.contents.setup
        with self.folder.probe() as probe:
            shared = setup.shared_files | {"run.dir": probe}
            if start.checkpoint and not start.is_own:
                shared["checkpoint.start_from"] = start.checkpoint.folder / MANIFEST_FILE
            setup = replace(setup, shared_files=shared)
            return self.resolved.launcher.start(setup, setup.placement, setup.recipe.parallel.threads)

    @contextmanager
    def _logging(self, start: Start) -> Iterator[RunLog]:
        recipe, folder, resumed_at = self.resolved.recipe, self.folder, start.step if start.is_own else 0
        info = RunInfo(folder.path, folder.identity(), yaml.safe_load(self.contents.recipe_yaml), resumed_at)
        with (
            closing(Loggers(recipe.log, self.resolved.loggers, info)) as loggers,
            step_display(recipe.sft.steps + (recipe.train.steps or 0)) as display,
        ):
            yield RunLog(folder.path, resumed_at, loggers, Watch(recipe), display)

    @contextmanager
    def _noting_failure(self, start: Start) -> Iterator[None]:
        """An error that ends the session, or the workers' start, is kept for `rlcore doctor` and the studio."""
        try:
            yield
        except Exception as error:
            logged = last_metrics(self.folder.path).get("step", -1)
            step = max(logged + 1, start.step, not self.resolved.recipe.eval.sets)
            sign = error.sign if isinstance(error, RunError) else RunError.sign
            message = str(error) if isinstance(error, RunError | UserError) else f"{type(error).__name__}: {error}"
            self.folder.note_failure(Failure(int(step), sign, without_passwords(message)))
            raise


@contextmanager
def claimed_run(recipe: Recipe, name: str, launcher: Launcher | None = None) -> Iterator[ClaimedRun]:
    path, stop = path_of(recipe.run.dir, name), StopRequest(_time_to_stop(recipe.run))
    with resolve_run(recipe, path, stop, launcher) as resolved:
        contents = _contents(resolved)
        with claim(path) as folder:
            try:
                yield ClaimedRun(resolved, contents, folder, stop)
            except NotWritten as error:
                if saved := by_step(path):
                    remedy = "free some space or repair the disk, and the same command continues from it"
                    raise RunError(f"{error}\n{saved[max(saved)]} is intact: {remedy}") from None
                raise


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
    for role, side in placed.recipe.side_models.items():
        if role in setup.sources:  # each block that names a shared teacher may move it
            fingerprints |= {f"{key}.path": fingerprints[f"{side.key}.path"] for key in side.shared_with}
    if store:
        store.create(fingerprints["model.path"])
        fingerprints["buffer.store"] = str(store.id)
    users_code = identity.users_functions(placed.recipe) | identity.scripts(placed.recipe)
    return CheckpointContents(setup, to_saved_yaml(placed.recipe), fingerprints, users_code)
