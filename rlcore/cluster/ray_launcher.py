"""Ranks as Ray actors, on a local instance that lives as long as the run."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlcore.cluster import hardware
from rlcore.cluster.launcher import PeerLost, WorkerFactory, failures_named_after, join_world
from rlcore.compat.ray_local import local_ray
from rlcore.core.errors import RunError, UserError, first_line
from rlcore.core.workers import Call, Worker, WorkerGroup

_ROOT_CAUSE_SECONDS = 15  # how long after a lost connection to wait for the failure behind it


@contextmanager
def ray_launcher() -> Iterator["RayLauncher"]:
    with ExitStack() as cleanup:
        yield RayLauncher(cleanup)


class RayLauncher:
    name = "ray"

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup

    def data_parallel_size(self, wanted: int | None, ranks_per_replica: int) -> int:
        if hardware.device_type() == "cpu":
            return wanted or 1
        gpus = torch.cuda.device_count()
        dp = wanted or max(1, gpus // ranks_per_replica)
        if dp * ranks_per_replica > gpus:
            raise UserError(
                f"parallel.tp x pp x dp needs {dp * ranks_per_replica} GPUs, and this machine has {gpus}; "
                'lower them, or try the layout on CPUs with CUDA_VISIBLE_DEVICES=""'
            )
        return dp

    def start(self, factory: WorkerFactory, size: int, threads: int | None) -> WorkerGroup:
        meeting_point = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlcore-"))) / "store"
        # Ray's CPUs only count slots: ranks may share cores.
        self._cleanup.enter_context(local_ray(cpus=size, gpus=torch.cuda.device_count()))
        import ray

        device = torch.device("cuda", 0) if hardware.device_type() == "cuda" else torch.device("cpu")
        actor_class: Any = ray.remote(num_cpus=1, num_gpus=int(device.type == "cuda"))(_Actor)
        actors = [actor_class.remote(str(Path.home())) for _ in range(size)]
        threads = threads or hardware.threads_per_rank(size)
        starts = [
            actor.start.remote(factory, device, threads, meeting_point, rank, size) for rank, actor in enumerate(actors)
        ]
        _RayFuture(starts).result()
        return _RayGroup(actors)


class _Actor:
    _worker: Worker

    def __init__(self, home: str) -> None:
        os.environ["HOME"] = home

    def start(
        self, factory: WorkerFactory, device: torch.device, threads: int, meeting_point: Path, rank: int, size: int
    ) -> None:
        torch.set_num_threads(threads)
        with failures_named_after(rank):
            join_world(device, one_machine=True, init_method=f"file://{meeting_point}", rank=rank, world_size=size)
            self._worker = factory(device)

    def run(self, call: Call) -> Any:
        with failures_named_after(torch.distributed.get_rank()):
            return call.run(self._worker)


class _RayGroup(WorkerGroup):
    def __init__(self, actors: list[Any]) -> None:
        self._actors, self.size = actors, len(actors)

    def dispatch(self, calls: Sequence[Call]) -> "_RayFuture":
        return _RayFuture([actor.run.remote(call) for actor, call in zip(self._actors, calls, strict=True)])


@dataclass(frozen=True)
class _RayFuture:
    references: list[Any]

    def result(self) -> list[Any]:
        """Takes the answers as they come: a failed rank's peers may be stuck in a collective for good."""
        import ray

        results, pending = {}, self.references
        consequence, give_up = None, float("inf")
        while pending and time.monotonic() < give_up:
            ready, pending = ray.wait(pending, timeout=1)
            for reference in ready:
                rank = self.references.index(reference)
                try:
                    results[rank] = ray.get(reference)
                except ray.exceptions.RayTaskError as error:
                    if not isinstance(error.cause, PeerLost):
                        raise error.cause from None
                    consequence, give_up = error.cause, min(give_up, time.monotonic() + _ROOT_CAUSE_SECONDS)
                except ray.exceptions.RayError as error:
                    raise RunError(f"rank {rank} died; it may have run out of memory. {first_line(error)}") from None
        if consequence:
            raise consequence
        return [results[rank] for rank in range(len(self.references))]
