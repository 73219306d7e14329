"""Starting vLLM inside a rank, beside Megatron, without letting it contact anything."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.core.imports import heavy_imports

# A seeded request whose prompt is prefilled in parts makes vLLM rewind its generator, which only CUDA's can do.
CPU_ARGUMENTS = {"enable_chunked_prefill": False}
# These all-reduces reach into their peers' GPUs, which Ray hides. NCCL needs no such thing.
CUDA_ARGUMENTS = {
    "disable_custom_all_reduce": True,
    "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
    "moe_backend": "triton",  # the others lay the experts' weights out anew, and a sync could not write into them
}
_CUDA_DEFAULTS = {
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "TRITON_F32_DEFAULT": "ieee",  # else fp32 attention runs in TF32
}


@contextmanager
def starting_vllm(device: torch.device) -> Iterator[None]:
    """Import vLLM and build its engine inside this."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",  # else it looks for a route to a public DNS server; a TP group is on one node
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        RANK=str(dist.get_rank()),
        LOCAL_RANK=str(device.index or 0) if device.type == "cuda" else os.environ.get("LOCAL_RANK", "0"),
    )
    logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR"))  # it logs while importing
    if device.type == "cpu":
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind")
        with heavy_imports():
            _repair_cpu_fallbacks()
    else:
        os.environ.update(_CUDA_DEFAULTS | os.environ)
    set_num_threads, threads = torch.set_num_threads, torch.get_num_threads()
    yield
    # vLLM's workers take the process for their own: one drops to a single thread, the other disables the setter.
    torch.set_num_threads = set_num_threads
    torch.set_num_threads(threads)


def leave_process_groups_to_us(engine: Any) -> None:
    """When it is collected, or at exit, vLLM destroys the default group, and fails if the launcher has done so."""
    engine.engine_core._finalizer.detach()
    gc.unfreeze()  # its other job; frozen objects make Triton's bindings report pages of leaks at exit


def _repair_cpu_fallbacks() -> None:
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.utils import cpu_triton_utils

    cpu_triton_utils._compute_slot_mapping_kernel_impl = _slot_mapping
    layer_utils.dispatch_cpu_unquantized_gemm = _keep_plain_weights


def _slot_mapping(
    _tokens: int,
    _max_tokens: int,
    query_starts: Tensor,
    positions: Tensor,
    block_table: Tensor,
    _stride: int,
    slots: Tensor,
    block_size: int,
    *_: Any,
) -> None:
    """In 0.32, the stand-in for this Triton kernel still takes two arguments that its caller has dropped."""
    torch.ops._C.compute_slot_mapping_kernel_impl(query_starts, positions, block_table, slots, block_size)


def _keep_plain_weights(layer: Any, remove_weight: bool) -> None:
    """Builds with oneDNN pack each weight once and drop the parameter, which leaves a sync nowhere to go."""
    layer.cpu_linear = torch.nn.functional.linear
