"""Two calls that sharded parameters need, and that are public only from PyTorch 2.13 on."""

from typing import Any

import torch.distributed as dist

reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def forget_forward_passes(root: Any) -> None:
    """`root` is the outermost module under `fully_shard`."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:  # what FSDP does at the end of a backward pass; no gradient is left for it to reduce
        root._get_fsdp_state()._root_post_backward_final_callback()
