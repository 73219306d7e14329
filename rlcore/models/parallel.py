"""Setting Megatron up for a layout, on the process group that the launcher made."""

import torch
from megatron.core import parallel_state, tensor_parallel

from rlcore.compat.megatron_cpu import redirect_cuda_to_cpu
from rlcore.compat.megatron_groups import destroy_megatron_groups
from rlcore.core.layout import Coordinates, Layout
from rlcore.core.workers import COLLECTIVE_TIMEOUT


def initialize_megatron(layout: Layout, device: torch.device) -> Coordinates:
    """Every rank calls this. It replaces the groups of any earlier layout."""
    if device.type == "cpu":
        redirect_cuda_to_cpu()
    destroy_megatron_groups()
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.expert_tp,
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds()) // 60,
    )
    # Nothing in training is random, but sequence parallelism and recompute fork Megatron's generators anyway.
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    at = Coordinates(
        tp=parallel_state.get_tensor_model_parallel_rank(),
        pp=parallel_state.get_pipeline_model_parallel_rank(),
        dp=parallel_state.get_data_parallel_rank(),
    )
    assert at == layout.coordinates(torch.distributed.get_rank()), "Megatron orders its ranks in another way"
    experts = parallel_state.get_expert_tensor_parallel_rank(), parallel_state.get_expert_model_parallel_rank()
    assert experts == layout.expert_coordinates(at), "Megatron orders its experts' ranks in another way"
    return at
