"""Starting and stopping vLLM inside a rank, beside Megatron, without letting it contact anything."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from rlcore.compat.vllm_cpu import run_on_any_cpu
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
        "moe_backend": "triton",  # the others lay the experts' weights out anew, and a sync could not write into them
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
        VLLM_HOST_IP="127.0.0.1",  # else it looks for a route to a public DNS server; a TP group is on one node
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_FLOAT32_MATMUL_PRECISION="highest",  # vLLM applies this to the whole process, and so to the trainer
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
def _keeping_the_default_group() -> Iterator[None]:
    """vLLM ends its clean-up by destroying the default group, which belongs to the launcher."""
    destroy = dist.destroy_process_group

    def destroy_if_named(group: Any = None) -> None:
        if group is not None:
            destroy(group)

    with patch.object(dist, "destroy_process_group", destroy_if_named):
        yield
