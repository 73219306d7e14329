"""One life of a run's workers: from their start to the run's end, or to their failure."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import yaml

from rlcore.buffer.saved_groups import read_groups
from rlcore.checkpoints.contents import CheckpointContents
from rlcore.checkpoints.saving import Checkpoints
from rlcore.core.errors import RunError
from rlcore.core.stop import StopRequest
from rlcore.core.urls import without_passwords
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.formats.checkpoint import MANIFEST_FILE
from rlcore.monitor.diagnosis.finding import Failure
from rlcore.monitor.diagnosis.watch import Watch
from rlcore.monitor.loggers import Loggers, RunInfo
from rlcore.run.folder import RunFolder
from rlcore.run.log import RunLog
from rlcore.run.loop import Loop
from rlcore.run.profiling import Profiler
from rlcore.run.resolve import Prepared
from rlcore.run.resume import Start, record_start
from rlcore.run.sources import Sources
from rlcore.run.wiring import Wiring


@dataclass(frozen=True)
class Attempt:
    run: Prepared
    contents: CheckpointContents
    folder: RunFolder
    stop: StopRequest

    def go_on_from(self, start: Start) -> None:
        run, workers = self.run, self._start_workers(start)
        recipe, sites = run.placed.recipe, run.placed.placement.sites
        self.folder.remove_leftovers()  # of the last attempt's ranks, which are gone only now
        trained = [workers.subset(ranks) for ranks in {sites[role].ranks for role in self.contents.roles_at(0)}]
        if start.checkpoint:
            arguments = start.checkpoint.folder, self.contents.roles_at(start.step)
            for call in [ranks.call_all(Worker.load_state, *arguments) for ranks in trained]:
                call.result()
        record_start(self.folder, start, self.contents.recipe_yaml)
        with self._logging(start) as log, ExitStack() as cleanup:
            checkpoints = Checkpoints(recipe.checkpoint, self.folder.path, trained, self.contents, log)

            def between_polls() -> None:
                self.stop.check()
                checkpoints.commit_if_written()

            parts = Wiring(run.placed, run.data, workers, between_polls)
            source = Sources(parts, run.store, run.replay, self.folder, self.stop, cleanup).main()
            phases = parts.phases(run.algorithm, source)
            profiler = Profiler(workers, recipe.run.profile_steps, self.folder.path / "traces")
            loop = Loop(
                phases,
                parts.learner,
                parts.evaluator(),
                parts.floors,
                checkpoints,
                self.folder,
                log,
                self.stop,
                profiler,
            )
            if start.checkpoint:
                loop.restore(read_groups(start.checkpoint.progress, start.checkpoint.folder))
            loop.run()

    @contextmanager
    def _logging(self, start: Start) -> Iterator[RunLog]:
        """An error that ends the attempt is kept for `rlcore doctor`."""
        recipe, folder, resumed_at = self.run.placed.recipe, self.folder, start.step if start.is_own else 0
        info = RunInfo(folder.path, folder.identity(), yaml.safe_load(self.contents.recipe_yaml), resumed_at)
        with closing(Loggers(recipe.log, self.run.loggers, info)) as loggers:
            log = RunLog(folder.path, resumed_at, loggers, Watch(recipe))
            try:
                yield log
            except RunError as error:
                step = max(log.last_step + 1, start.step, not recipe.eval.sets)
                folder.note_failure(Failure(int(step), error.sign, without_passwords(str(error))))
                raise

    def _start_workers(self, start: Start) -> WorkerGroup:
        setup = self.contents.setup
        with self.folder.probe() as probe:
            shared = setup.shared_files | {"run.dir": probe}
            if start.checkpoint and not start.is_own:
                shared["checkpoint.start_from"] = start.checkpoint.folder / MANIFEST_FILE
            setup = replace(setup, shared_files=shared)
            return self.run.launcher.start(setup, setup.placement, setup.recipe.parallel.threads)
