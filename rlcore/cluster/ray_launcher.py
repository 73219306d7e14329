"""Ranks as Ray actors: on a running cluster, or on a local instance that lives as long as the run."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from rlcore.cluster import hardware
from rlcore.cluster.launcher import WorkerFactory
from rlcore.cluster.placement import Devices
from rlcore.cluster.ray_actor import Job, RankActor
from rlcore.cluster.ray_group import RayGroup
from rlcore.compat.ray_cluster import joined_ray
from rlcore.compat.ray_local import local_ray
from rlcore.config.schema.running import DeadlineConfig, RayConfig
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.core.workers import WorkerGroup


@contextmanager
def ray_launcher(config: RayConfig, deadlines: DeadlineConfig | None = None) -> Iterator["RayLauncher"]:
    with ExitStack() as cleanup:
        yield RayLauncher(config, deadlines or DeadlineConfig(), cleanup)


class RayLauncher:
    name = "ray"
    restarts_ranks = True

    def __init__(self, config: RayConfig, deadlines: DeadlineConfig, cleanup: ExitStack) -> None:
        self._cleanup, self._wait_seconds, self._deadlines = cleanup, config.wait_seconds, deadlines
        self._ranks, self._has_started = ExitStack(), False  # Ray itself ends the last ranks, when we leave it
        self._address = config.address or os.environ.get("RAY_ADDRESS")
        if self._address:
            cleanup.enter_context(joined_ray(self._address))
            self.devices = _cluster_devices(config)
        elif hardware.device_type() == "cuda":
            self.devices = Devices("cuda", (torch.cuda.device_count(),))
        else:
            self.devices = Devices("cpu")
        self.machine = hardware.this_machine(self.devices.kind)

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        self._ranks.close()
        if not self._address and not self._has_started:
            # Ray's CPUs only count slots: ranks may share cores.
            self._cleanup.enter_context(local_ray(cpus=placement.size, gpus=self.devices.count))
        self._has_started = True
        group = RayGroup(dict(enumerate(self._place_actors(placement))), self._deadlines)
        group.contacts = dict(enumerate(group.set_up("contact")))
        meeting_point: Path | int
        if self._address:
            (meeting_point,) = group.subset(range(1)).set_up("open_store")
        else:
            meeting_point = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlcore-"))) / "store"
        device = torch.device("cuda", 0) if self.devices.kind == "cuda" else torch.device("cpu")
        addresses = [contact.address for contact in group.contacts.values()]
        group.set_up("start", Job(factory, placement, device, threads, addresses, meeting_point))
        return group

    def _place_actors(self, placement: Placement) -> list[Any]:
        """All or nothing, with a bundle for each TP group: Ray never splits a bundle over nodes."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        resource = "GPU" if self.devices.kind == "cuda" else "CPU"
        group = ray.util.placement_group([{resource: float(block)} for block in placement.blocks], strategy="PACK")
        self._ranks.callback(ray.util.remove_placement_group, group)  # which kills its actors, even stopped ones
        if not group.wait(self._wait_seconds):
            free = ray.available_resources().get(resource, 0)
            raise UserError(
                f"the run needs {placement.size} {resource}(s), and only {free:g} "
                f"came free within ray.wait_seconds={self._wait_seconds:g}; end other jobs, or wait longer"
            )
        options: dict[str, Any] = {"num_cpus": int(resource == "CPU"), "num_gpus": int(resource == "GPU")}
        options["enable_task_events"] = False  # Ray's head would remember every call, and grow with each step
        actor_class: Any = ray.remote(**options)(RankActor)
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
