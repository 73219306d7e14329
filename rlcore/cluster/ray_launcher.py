"""Ranks as Ray actors: on a running cluster, or on a local instance that lives as long as the run."""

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
from rlcore.cluster.launcher import PeerLost, WorkerFactory
from rlcore.cluster.placement import Devices
from rlcore.cluster.ray_actor import Job, RankActor
from rlcore.compat.ray_cluster import joined_ray
from rlcore.compat.ray_local import local_ray
from rlcore.config.schema import RayConfig
from rlcore.core.errors import RunError, UserError, first_line
from rlcore.core.layout import Placement
from rlcore.core.workers import Call, WorkerGroup

_ROOT_CAUSE_SECONDS = 15  # how long after a lost connection to wait for the failure behind it


@contextmanager
def ray_launcher(config: RayConfig) -> Iterator["RayLauncher"]:
    with ExitStack() as cleanup:
        yield RayLauncher(config, cleanup)


class RayLauncher:
    name = "ray"

    def __init__(self, config: RayConfig, cleanup: ExitStack) -> None:
        self._cleanup, self._wait_seconds = cleanup, config.wait_seconds
        self._address = config.address or os.environ.get("RAY_ADDRESS")
        if self._address:
            cleanup.enter_context(joined_ray(self._address))
            self.devices = _cluster_devices(config)
        elif hardware.device_type() == "cuda":
            self.devices = Devices("cuda", (torch.cuda.device_count(),))
        else:
            self.devices = Devices("cpu")

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        meeting_point: Path | int
        if not self._address:
            meeting_point = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlcore-"))) / "store"
            # Ray's CPUs only count slots: ranks may share cores.
            self._cleanup.enter_context(local_ray(cpus=placement.size, gpus=self.devices.count))
        actors = self._place_actors(placement)
        addresses = _RayFuture([actor.address.remote() for actor in actors]).result()
        if self._address:
            (meeting_point,) = _RayFuture([actors[0].open_store.remote()]).result()
        device = torch.device("cuda", 0) if self.devices.kind == "cuda" else torch.device("cpu")
        job = Job(factory, placement, device, threads, addresses, meeting_point)
        _RayFuture([actor.start.remote(job) for actor in actors]).result()
        return _RayGroup(dict(enumerate(actors)))

    def _place_actors(self, placement: Placement) -> list[Any]:
        """All or nothing, with a bundle for each TP group: Ray never splits a bundle over nodes."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        resource = "GPU" if self.devices.kind == "cuda" else "CPU"
        group = ray.util.placement_group([{resource: float(block)} for block in placement.blocks], strategy="PACK")
        if not group.wait(self._wait_seconds):
            free = ray.available_resources().get(resource, 0)
            raise UserError(
                f"the run needs {placement.size} {resource}(s), and only {free:g} "
                f"came free within ray.wait_seconds={self._wait_seconds:g}; end other jobs, or wait longer"
            )
        actor_class: Any = ray.remote(num_cpus=int(resource == "CPU"), num_gpus=int(resource == "GPU"))(RankActor)
        bundles = [bundle for bundle, block in enumerate(placement.blocks) for _ in range(block)]
        strategies = [PlacementGroupSchedulingStrategy(group, bundle) for bundle in bundles]
        return [
            actor_class.options(scheduling_strategy=strategy).remote(rank, str(Path.home()))
            for rank, strategy in enumerate(strategies)
        ]


def _cluster_devices(config: RayConfig) -> Devices:
    import ray

    deadline = time.monotonic() + config.wait_seconds
    while len(nodes := [node["Resources"] for node in ray.nodes() if node["Alive"]]) < config.min_nodes:
        if time.monotonic() > deadline:
            raise UserError(
                f"only {len(nodes)} of ray.min_nodes={config.min_nodes} nodes joined the cluster within "
                f"ray.wait_seconds={config.wait_seconds:g}; check the others, or wait longer"
            )
        time.sleep(1)
    kind, resource = ("cuda", "GPU") if any(node.get("GPU") for node in nodes) else ("cpu", "CPU")
    return Devices(kind, tuple(int(node.get(resource, 0)) for node in nodes))


class _RayGroup(WorkerGroup):
    def __init__(self, actors: dict[int, Any]) -> None:
        self._actors, self.size = actors, len(actors)

    def dispatch(self, calls: Sequence[Call]) -> "_RayFuture":
        answers = [actor.run.remote(call) for actor, call in zip(self._actors.values(), calls, strict=True)]
        return _RayFuture(answers, first_rank=min(self._actors))

    def subset(self, ranks: range) -> WorkerGroup:
        return _RayGroup({rank: self._actors[rank] for rank in ranks})


@dataclass(frozen=True)
class _RayFuture:
    references: list[Any]
    first_rank: int = 0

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
                    death = f"rank {self.first_rank + rank} died; it may have run out of memory"
                    raise RunError(f"{death}. {first_line(error)}") from None
        if consequence:
            raise consequence
        return [results[rank] for rank in range(len(self.references))]
