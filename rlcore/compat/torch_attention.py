"""Causal attention for queries that are the last positions of the keys.

PyTorch's own way to ask for that is a `CausalBias`. It allocates an unused [2, queries, keys] tensor, 7.6 GiB at
32,000 tokens, and cannot be made under a dispatch mode, which profilers and selective recompute use. So this calls
the kernel that the bias would choose.
"""

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalVariant

_ALIGNMENT = 16  # bytes, of every head


def has_efficient_kernel(query: Tensor) -> bool:
    if not query.is_cuda or query.shape[-1] * query.itemsize % _ALIGNMENT:
        return False
    return query.dtype != torch.bfloat16 or torch.cuda.get_device_capability(query.device)[0] >= 8


def efficient_causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The arguments and the result are [batch, heads, tokens, head_dim]."""
    output: Tensor = torch.ops.aten._efficient_attention_forward(
        *(each.transpose(1, 2) for each in (query, key, value)),
        bias=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=None,
        max_seqlen_k=None,
        dropout_p=0.0,
        custom_mask_type=int(CausalVariant.LOWER_RIGHT),
        compute_log_sumexp=torch.is_grad_enabled(),  # for the backward pass
        scale=scale,
    )[0]
    return output.transpose(1, 2)
