"""Ranks as Ray actors: on a running cluster, or on a local instance that lives as long as the run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlcore.cluster import hardware, network
from rlcore.cluster.deadlines import Contact, StackServer
from rlcore.cluster.placement import Devices
from rlcore.cluster.rank_process import failures_named_after, run_call
from rlcore.cluster.ray_bundles import bundle_of_each_rank, bundle_sizes
from rlcore.cluster.ray_group import RayGroup
from rlcore.cluster.ray_hosts import ray_hosts
from rlcore.cluster.ray_nodes import (
    RESOURCES,
    Forwarded,
    cluster_devices,
    cluster_machine,
    forwarded_variables,
    is_granted,
)
from rlcore.compat.ray_cluster import joined_ray, local_ray
from rlcore.compat.ray_start import temporary_folder
from rlcore.config.schema.running import DeadlineConfig, RayConfig
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.core.nodes import Node, this_node
from rlcore.core.workers import COLLECTIVE_TIMEOUT, Call, RankInfo, WorkerFactory, WorkerGroup

# Any number of ranks can share this machine's cores, so each reserves next to nothing.
_SHARE_OF_A_LOCAL_CPU = 0.001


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
        self._running: tuple[object, RayGroup] | None = None  # the ranks, with what they were launched for
        self._nodes_with_ranks: set[str] = set()
        self._address = config.address or os.environ.get("RAY_ADDRESS")
        if self._address:
            cleanup.enter_context(joined_ray(self._address))
            self.devices = cluster_devices(config, deadlines.start)
            self.machine = cluster_machine(self.devices.kind, deadlines.start)
        else:
            self.devices = _local_devices(config.device)
            self.machine = hardware.this_machine(self.devices.kind)

    def launch(self, placement: Placement, threads: int | None) -> WorkerGroup:
        # On one machine, it does not matter which ranks share a bundle.
        bundles = bundle_sizes(placement, self.devices) if self._address else None
        shape = placement.worlds, None if placement.colocated else placement.sync_ranks, bundles, threads
        if not self._running or self._running[0] != shape:
            self.end_ranks()
            self._running = shape, self._new_ranks(placement, threads)
        return self._running[1]

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        (ranks := self.launch(placement, threads)).build(factory)
        return ranks

    def end_ranks(self) -> None:
        self._running = None
        self._ranks.close()

    def nodes(self) -> AbstractContextManager[list[Node]]:
        return ray_hosts(self._nodes_with_ranks, self.devices.kind) if self._address else this_node()

    def _new_ranks(self, placement: Placement, threads: int | None) -> RayGroup:
        if not self._address and not self._has_started:
            # Ray starts a process in advance for each of its CPUs.
            self._cleanup.enter_context(local_ray(cpus=placement.size, gpus=self.devices.count))
        self._has_started = True
        group = RayGroup(dict(enumerate(self._place_actors(placement))), self._deadlines)
        group.contacts = dict(enumerate(group.call_actors("contact")))
        meeting_point: Path | int
        if self._address:
            (meeting_point,) = group.subset(range(1)).call_actors("open_store")
        else:
            folder = tempfile.TemporaryDirectory(prefix="rlcore-", dir=temporary_folder())
            meeting_point = Path(self._cleanup.enter_context(folder)) / "store"
        device = torch.device("cuda", 0) if self.devices.kind == "cuda" else torch.device("cpu")
        addresses = [contact.address for contact in group.contacts.values()]
        group.call_actors("join", _Job(placement, device, threads, addresses, meeting_point))
        return group

    def _place_actors(self, placement: Placement) -> list[Any]:
        """All or nothing."""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        resource, sizes = RESOURCES[self.devices.kind], bundle_sizes(placement, self.devices)
        share = 1.0 if self.devices.per_node else _SHARE_OF_A_LOCAL_CPU
        group = ray.util.placement_group([{resource: round(size * share, 4)} for size in sizes], strategy="PACK")
        self._ranks.callback(ray.util.remove_placement_group, group)  # which kills its actors, even stopped ones
        if not is_granted(group, self._wait_seconds, self._deadlines.start):
            free = ray.available_resources().get(resource, 0)
            together = f", in groups of up to {max(sizes)} on one node" * (max(sizes) > 1)
            raise UserError(
                f"the run needs {placement.size} {resource}(s){together}, and only {free:g} came free within "
                f"ray.wait_seconds={self._wait_seconds:g}; stop other jobs, or raise ray.wait_seconds"
            )
        node_of = ray.util.placement_group_table(group)["bundles_to_node_id"]
        self._nodes_with_ranks = set(node_of.values())
        bundles = bundle_of_each_rank(sizes, [node_of[bundle] for bundle in range(len(sizes))])
        # A local instance has inherited the whole environment.
        variables = forwarded_variables() if self._address else Forwarded({}, {})
        options: dict[str, Any] = {"num_cpus": share * (resource == "CPU"), "num_gpus": int(resource == "GPU")}
        options["enable_task_events"] = False  # Ray's head would remember every call, and grow with each step
        if variables.overrides:  # some libraries read theirs on import, so the process must start with them
            options["runtime_env"] = {"env_vars": variables.overrides}
        actor_class: Any = ray.remote(**options)(RankActor)
        strategies = [PlacementGroupSchedulingStrategy(group, bundle) for bundle in bundles]
        return [
            actor_class.options(scheduling_strategy=strategy).remote(rank, str(Path.home()), variables.defaults)
            for rank, strategy in enumerate(strategies)
        ]


@dataclass(frozen=True)
class _Job:
    placement: Placement
    device: torch.device
    threads: int | None
    addresses: list[str]  # of each rank's node
    meeting_point: Path | int  # a file on one machine; else the port of rank 0's store


class RankActor:
    """The process of one rank."""

    def __init__(self, rank: int, home: str, default_variables: dict[str, str]) -> None:
        import ray

        self._rank, self._stacks = rank, StackServer(ray.util.get_node_ip_address())
        os.environ["HOME"] = home  # Ray may run with a temporary one
        for name, value in default_variables.items():
            os.environ.setdefault(name, value)

    def contact(self) -> Contact:
        return self._stacks.contact

    def open_store(self) -> int:
        self._server = network.store_on(self._stacks.contact.address)
        return self._server.port

    def join(self, job: _Job) -> None:
        """Join this rank's world, and the bridge if the engines have a world of their own."""
        with self._stacks.busy(), failures_named_after(self._rank):
            address, bridged = job.addresses[self._rank], job.placement.sync_ranks
            torch.set_num_threads(job.threads or hardware.threads_per_rank(job.addresses.count(address)))
            network.use_network_of(address)
            store: dist.Store
            if isinstance(job.meeting_point, Path):
                store = dist.FileStore(str(job.meeting_point), -1)
            else:
                store = dist.TCPStore(job.addresses[0], job.meeting_point)
            store.set_timeout(COLLECTIVE_TIMEOUT)
            world = next(ranks for ranks in job.placement.worlds if self._rank in ranks)
            own_store = dist.PrefixStore(f"world{world.start}", store)
            network.join_world(job.device, store=own_store, rank=world.index(self._rank), world_size=len(world))
            bridge = None
            if self._rank in bridged and not job.placement.colocated:
                bridge = network.join_bridge(job.device, dist.PrefixStore("bridge", store), self._rank, len(bridged))
            self._info = RankInfo(job.device, self._rank, bridge, address)

    def run(self, call: Call, bulk: Any) -> Any:
        """`bulk` comes apart from the call, because Ray fetches only a whole argument from its object store."""
        with failures_named_after(self._rank):
            return run_call(call._replace(bulk=bulk), self._info, self._stacks)


def _local_devices(wanted: str) -> Devices:
    if wanted == "cuda" and hardware.device_type() != "cuda":
        raise UserError(f"ray.device=cuda, and PyTorch {torch.__version__} sees no GPU here; set ray.device=auto")
    is_on_gpus = wanted != "cpu" and hardware.device_type() == "cuda"
    return Devices("cuda", (torch.cuda.device_count(),)) if is_on_gpus else Devices("cpu")
