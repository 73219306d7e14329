"""The nodes of a joined Ray cluster: their devices, what they can run, and the environment that their ranks get."""

import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rlcore.cluster import hardware
from rlcore.cluster.placement import Devices
from rlcore.compat import ray_cluster
from rlcore.config.schema.running import RayConfig
from rlcore.core.errors import UserError
from rlcore.core.machine import Machine

_OF_THE_RANKS_LIBRARIES = re.compile(
    r"(NCCL|GLOO|VLLM|NVTE|TORCH_NCCL|TORCH_DISTRIBUTED|TORCH_CPP|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUBLAS|CUDNN|FI|UCX)_.+"
    r"|PYTORCH_(\w+_)?ALLOC_CONF|TORCH_LOGS|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)"
)
# These identify one machine or one process, or describe what the command's machine has installed.
_OF_ONE_NODE = re.compile(r"VLLM_(HOST_IP|LOOPBACK_IP|PORT|DP_\w+)|NCCL_(HOSTID|COMM_ID)|\w+_(VERSION|HOME|ROOT)")
SECRET = re.compile(r"(^|_)(KEYS?|TOKEN|SECRETS?|PASSWORD|CREDENTIALS?)(_|$)")
# These name a node's devices or files. Most clusters have the same on every node, but a node knows its own best.
_MAY_DIFFER_BY_NODE = re.compile(r"\w+_(IFNAME|IFACE|HCA|GID_INDEX|DEVICES|THREADS_BIND|PATH|DIR|FILE)|VLLM_\w+_ROOT")


class Forwarded(NamedTuple):
    overrides: dict[str, str]
    defaults: dict[str, str]  # for the nodes that do not set them


def forwarded_variables() -> Forwarded:
    """Ranks get the environment of their node's `ray start`, so `NCCL_DEBUG=INFO rlcore train` would miss them."""
    forwarded = Forwarded({}, {})
    for name, value in os.environ.items():
        if _OF_THE_RANKS_LIBRARIES.fullmatch(name) and not SECRET.search(name):
            if _MAY_DIFFER_BY_NODE.fullmatch(name):
                forwarded.defaults[name] = value
            elif not _OF_ONE_NODE.fullmatch(name):
                forwarded.overrides[name] = value
    return forwarded


RESOURCES = {"cuda": "GPU", "cpu": "CPU"}  # Ray's name for each kind of device


def cluster_devices(config: RayConfig, start_seconds: float) -> Devices:
    deadline = time.monotonic() + config.wait_seconds
    while (count := len(alive_nodes())) < config.min_nodes:
        if time.monotonic() > deadline:
            raise UserError(
                f"only {count} of ray.min_nodes={config.min_nodes} nodes joined the cluster within "
                f"ray.wait_seconds={config.wait_seconds:g}; check the other nodes, or raise ray.wait_seconds"
            )
        time.sleep(1)
    has_gpus = bool(_nodes_with("cuda"))
    can_grow = ray_cluster.cluster_can_grow(waits_for_report=not has_gpus)
    kind = config.device if config.device != "auto" else "cuda" if has_gpus or can_grow else "cpu"
    if not _nodes_with(kind):
        _ask_for_a_node(kind, config.wait_seconds, start_seconds)
    return Devices(
        kind, tuple(int(node["Resources"][RESOURCES[kind]]) for node in _nodes_with(kind)), can_grow=can_grow
    )


def is_granted(group: Any, wait_seconds: float, start_seconds: float) -> bool:
    """Waits for a placement group. The time in which an autoscaler starts nodes counts only against `start_seconds`."""
    began = last_progress = time.monotonic()
    while not group.wait(1):
        now = time.monotonic()
        if now - began < start_seconds and ray_cluster.is_starting_nodes():
            last_progress = now
        if now - last_progress >= wait_seconds:
            return False
    return True


def cluster_machine(kind: str, start_seconds: float) -> Machine:
    """What every node that could host a rank can run."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # The task reserves nothing, so it also runs on a busy node. Its process ends with it, and so frees the GPU.
    variables = forwarded_variables().overrides | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0, runtime_env={"env_vars": variables})(_describe)
    answers = {}
    for node in _nodes_with(kind):
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers[name_of(node)] = task.options(scheduling_strategy=there).remote(kind)
    machines, deadline = {}, time.monotonic() + start_seconds
    for name, answer in answers.items():
        try:
            machines[name] = ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
        except ray.exceptions.GetTimeoutError:
            raise UserError(
                f"{name} did not answer within run.deadline.start={start_seconds:g}; check that node, or raise that "
                "deadline"
            ) from None
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            remedy = "" if isinstance(cause, UserError) else "; every node needs rlcore and its packages installed"
            raise UserError(f"{name} cannot host a rank: {str(cause).strip().splitlines()[-1]}{remedy}") from None
    return common_to(machines)


def common_to(machines: Mapping[str, Machine]) -> Machine:
    """`machines` are by the node's name."""

    def difference(trait: Callable[[Machine], str]) -> str | None:
        nodes: dict[str, list[str]] = {}
        for name, machine in machines.items():
            nodes.setdefault(trait(machine), []).append(name)
        parts = [f"{value} on {one}" + f" and {len(more)} more" * bool(more) for value, (one, *more) in nodes.items()]
        return ", ".join(parts) if len(parts) > 1 else None

    first, each = next(iter(machines.values())), machines.values()
    obstacles = {
        library: f"{obstacle}, on {name}"
        for name, machine in machines.items()
        for library, obstacle in machine.kernel_obstacles.items()
    }
    differences = {
        "vllm": difference(lambda machine: f"vLLM {machine.vllm_version}" if machine.vllm_version else "no vLLM"),
        "dtype": difference(lambda machine: "fast bf16" if machine.has_fast_bfloat16 else "no fast bf16"),
        "kernels": difference(
            lambda machine: " and ".join(sorted(obstacles.keys() - machine.kernel_obstacles.keys())) or "no library"
        ),
    }
    return Machine(
        first.device_kind,
        all(machine.has_fast_bfloat16 for machine in each),
        None if differences["vllm"] else first.vllm_version,
        obstacles,
        {trait: text for trait, text in differences.items() if text},
        min(machine.memory_bytes for machine in each),
        min(machine.host_bytes for machine in each),
    )


def _describe(kind: str) -> Machine:
    if kind == "cuda" and hardware.device_type() != "cuda":
        raise UserError(
            f"Ray counts GPUs there, but that node's PyTorch {torch.__version__} sees none; install a build for CUDA "
            "that fits the driver, or set ray.device=cpu"
        )
    return hardware.this_machine(kind)


def _ask_for_a_node(kind: str, wait_seconds: float, start_seconds: float) -> None:
    """An autoscaler starts a node only for a request that waits."""
    import ray

    request = ray.util.placement_group([{RESOURCES[kind]: 1.0}])
    try:
        if not is_granted(request, wait_seconds, start_seconds):
            instead = "; to train on its CPUs, set ray.device=cpu" * (kind == "cuda")
            raise UserError(
                f"the cluster has no node with a {RESOURCES[kind]}, and started none within "
                f"ray.wait_seconds={wait_seconds:g}; see `ray status`, or raise ray.wait_seconds{instead}"
            )
    finally:
        ray.util.remove_placement_group(request)


def _nodes_with(kind: str) -> list[dict[str, Any]]:
    return [node for node in alive_nodes() if node["Resources"].get(RESOURCES[kind], 0) >= 1]


def name_of(node: Mapping[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]})"


def alive_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]
