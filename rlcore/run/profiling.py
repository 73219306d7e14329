"""`run.profile_steps`: a PyTorch trace of each chosen step, from every rank."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlcore.core.files import writing
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.monitor.console import say


@dataclass(frozen=True)
class Profiler:
    workers: WorkerGroup
    steps: Collection[int]
    folder: Path

    @contextmanager
    def of_step(self, step: int) -> Iterator[None]:
        if step not in self.steps:
            yield
            return
        with writing(folder := self.folder / f"step_{step}"):
            folder.mkdir(parents=True, exist_ok=True)
        self.workers.call_all(Worker.start_trace).result()
        yield
        self.workers.call_all(Worker.save_trace, folder).result()
        say(f"traced  {folder}")
