"""Megatron 0.16 forgets most of its process groups without destroying them, and gloo's threads keep polling."""

import torch.distributed as dist
from megatron.core import parallel_state


def destroy_megatron_groups() -> None:
    groups = parallel_state._global_process_group_list or []
    parallel_state.destroy_model_parallel()
    for group in groups:
        if group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)
