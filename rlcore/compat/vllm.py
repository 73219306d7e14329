"""Workarounds for vLLM: running it inside a rank beside Megatron, offline, and on any CPU.

vLLM is imported only inside the functions, after its environment variables have been set.
"""

import functools
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from rlcore.core.imports import heavy_imports

_CUDA_DEFAULTS = {
    # These all-reduces reach into their peers' GPUs, which Ray hides. NCCL needs no such thing.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "TRITON_F32_DEFAULT": "ieee",  # else fp32 attention runs in TF32
}
# rlcore sets the first two for vLLM, and vLLM's CPU platform overwrites the others. They are put back, because the
# process's next run reads its place in the job from them, and its child processes inherit them.
_RESTORED_VARIABLES = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD")


def cuda_arguments(device: torch.device) -> dict[str, Any]:
    """The engine arguments without which vLLM would fail in a rank on a GPU."""
    return {
        # As with the variables above, these all-reduces need to see their peers' GPUs.
        "disable_custom_all_reduce": True,
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        "moe_backend": "triton",  # the others lay the experts' weights out anew after every sync
        # That cache lies outside PyTorch's count of memory, and caps what the process may allocate while it is awake.
        "enable_extensible_kv_cache": False,
        # A compiled graph names its GPU by index, but vLLM's cache of graphs is keyed only by rank. Rank 1 is on
        # cuda:0 under Ray and on cuda:1 under torchrun. This entry joins the key, and has no other effect.
        "additional_config": {"rlcore_device_index": device.index or 0},
    }


@contextmanager
def starting_vllm(device: torch.device) -> Iterator[None]:
    """Import vLLM and build its engine inside this. A process has at most one engine at a time."""
    variables = {name: os.environ.get(name) for name in _RESTORED_VARIABLES}
    set_num_threads, threads = torch.set_num_threads, torch.get_num_threads()
    _set_variables(device)
    try:
        with heavy_imports():
            if device.type == "cpu":
                run_on_any_cpu()
            from vllm.distributed import parallel_state

        with _keeping_the_default_group():  # an earlier start that failed halfway has left its groups behind
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
        with _groups_that_may_span_nodes():
            yield
    finally:
        # vLLM's workers take the process for their own: one drops to a single thread, the other disables the setter.
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def leave_process_groups_to_us(engine: Any) -> None:
    """When it is collected, or at exit, vLLM destroys the default group, and fails if the launcher has done so."""
    engine.engine_core._finalizer.detach()
    gc.unfreeze()  # its other job; frozen objects make Triton's bindings report pages of leaks at exit


def shut_down_vllm(engine: Any) -> None:
    """Free the model, the cache, the sleep mode's memory pools and vLLM's own groups. The engine must be awake."""
    with _keeping_the_default_group():
        engine.engine_core.engine_core.shutdown()
    engine.renderer.shutdown()


def _set_variables(device: torch.device) -> None:
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",  # else it looks for a route to a public DNS server
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_FLOAT32_MATMUL_PRECISION="highest",  # vLLM applies this to the whole process, and so to the trainer
        VLLM_RELOAD_MODE="direct",  # only that has a load plan, and needs no memory for a second copy of a layer
        RANK=str(dist.get_rank()),
        LOCAL_RANK=str(device.index or 0) if device.type == "cuda" else os.environ.get("LOCAL_RANK", "0"),
    )
    logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR"))  # it logs while importing
    if device.type == "cpu":
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # reports a missing GPU when imported
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
    else:
        os.environ.update(_CUDA_DEFAULTS | os.environ)


@contextmanager
def _groups_that_may_span_nodes() -> Iterator[None]:
    """vLLM's TP groups then use nothing but gloo and NCCL between nodes, on the network that the launcher has chosen.

    Its message queue would open a port of its own, for pickles; without one, it broadcasts them over gloo. And on CPUs
    it takes all ranks of an external launcher to share their memory.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.distributed.parallel_state import in_the_same_node_as

    def share_memory(communicator: Any) -> bool:
        return all(in_the_same_node_as(communicator.cpu_group))

    with (
        patch.object(MessageQueue, "create_from_process_group", return_value=None),
        patch.object(CpuCommunicator, "_all_group_ranks_share_shm_group_name", share_memory),
    ):
        yield


@contextmanager
def _keeping_the_default_group() -> Iterator[None]:
    """vLLM ends its clean-up by destroying the default group, which belongs to the launcher."""
    destroy = dist.destroy_process_group

    def destroy_if_named(group: Any = None) -> None:
        if group is not None:
            destroy(group)

    with patch.object(dist, "destroy_process_group", destroy_if_named):
        yield


class PeakMemory:
    """The peak memory of a GPU on which vLLM sleeps.

    A sleeping vLLM gives its memory back to the driver but keeps its tensors, so PyTorch still counts them as
    allocated, and its peak could exceed the size of the GPU. This takes the peak of each period between a sleep and a
    wake, without what was then asleep.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._earlier_peak, self._asleep = device, 0, 0

    @property
    def bytes(self) -> int:
        return max(self._earlier_peak, torch.cuda.max_memory_allocated(self._device) - self._asleep)

    @contextmanager
    def sleeping_or_waking(self) -> Iterator[None]:
        if self._device.type != "cuda":  # on CPUs, vLLM's sleep frees nothing
            yield
            return
        self._earlier_peak = self.bytes
        yield
        self._asleep = _bytes_asleep()
        torch.cuda.reset_peak_memory_stats(self._device)


def _bytes_asleep() -> int:
    """Of the tensors that PyTorch counts, but whose memory vLLM has given back."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator.get_instance()
    asleep = {address for address, allocation in allocator.pointer_to_data.items() if allocation.is_asleep}
    pools = [pool for of_one_tag in allocator.allocator_and_pools.values() for pool, _ in of_one_tag]
    sizes = {segment["address"]: segment["allocated_size"] for pool in pools for segment in pool.snapshot()}
    return sum(size for address, size in sizes.items() if address in asleep)


@functools.cache
def run_on_any_cpu() -> None:
    """Lets vLLM run without triton-cpu, take new weights and use EP on CPUs. Call it before the engine is built."""
    from vllm import triton_utils
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.model_executor.layers import vocab_parallel_embedding

    for module in (layer_utils, vocab_parallel_embedding):
        module.dispatch_cpu_unquantized_gemm = _keep_plain_weights
    _let_cpu_experts_follow_their_map()
    if not triton_utils.HAS_TRITON:
        _use_the_runner_without_triton()


def repack_experts(model: Any, device: torch.device) -> None:
    """Call it after a reload. On CPUs vLLM pads and packs the experts only once, and takes later weights for packed."""
    for layer in model.modules() if device.type == "cpu" else ():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _let_cpu_experts_follow_their_map() -> None:
    """With EP, vLLM's CPU kernel would take the experts' global numbers for local ones, and read beyond its weights.

    Here a token that chose another rank's expert goes to a local one, with a weight of 0.
    """
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    apply = CPUUnquantizedExperts.apply

    def apply_own_experts(experts: Any, **arguments: Any) -> None:
        if (local_numbers := arguments["expert_map"]) is not None:
            chosen, weights = local_numbers[arguments["topk_ids"]], arguments["topk_weights"]
            arguments |= {"topk_ids": chosen.clamp(min=0), "topk_weights": weights * (chosen >= 0), "expert_map": None}
        apply(experts, **arguments)

    CPUUnquantizedExperts.apply = apply_own_experts


def _use_the_runner_without_triton() -> None:
    """On x86-64 vLLM demands triton-cpu, which is not on PyPI. For other CPUs it has a model runner without Triton.

    That runner works on x86-64 too, with the two kernel files that `tools/install_vllm.py` adds to the build.
    """
    from vllm import triton_utils
    from vllm.platforms.cpu import CpuPlatform

    check_config = CpuPlatform.check_and_update_config

    def check_config_as_if_with_triton(config: Any) -> None:
        with patch.object(triton_utils, "HAS_TRITON", True):
            check_config(config)

    CpuPlatform.check_and_update_config = staticmethod(check_config_as_if_with_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def _keep_plain_weights(layer: Any, remove_weight: bool) -> None:
    """Builds with oneDNN pack each weight once and drop the parameter, which leaves a sync nowhere to go."""
    layer.cpu_linear = torch.nn.functional.linear
