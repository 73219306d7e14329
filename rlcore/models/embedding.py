"""The forward pass of Megatron's embedding, with a gradient that touches only the rows that were looked up."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from rlcore.compat.megatron import gradient_placeholder
from rlcore.families.architecture import Architecture


def embed(table: Any, model: Architecture, input_ids: Tensor, **_: Any) -> Tensor:
    """From ids [1, tokens] to [this rank's tokens, 1, hidden]. `table` is a `VocabParallelEmbedding`."""
    ids = input_ids.view(-1, 1)
    rows = ids - table.vocab_start_index
    own_rows = rows.clamp(0, len(table.weight) - 1)
    is_own = own_rows == rows
    learns = is_own if model.padding_id is None else is_own & (ids != model.padding_id)
    hidden = _Lookup.apply(table.weight, own_rows, is_own, learns)
    if table.reduce_scatter_embeddings:  # sequence parallelism
        hidden = tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden, group=table.tp_group)
    else:
        hidden = tensor_parallel.reduce_from_tensor_model_parallel_region(hidden, group=table.tp_group)
    if model.embedding_scale == 1:
        return hidden
    return hidden * torch.tensor(model.embedding_scale, dtype=hidden.dtype).item()  # rounded, as in transformers


class _Lookup(torch.autograd.Function):
    """PyTorch's own would fill a gradient as large as the table for every pack, and DDP would add all of it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, is_own: Tensor, learns: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(rows, learns)
        return torch.embedding(weight, rows).mul_(is_own.unsqueeze(-1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, learns = ctx.saved_tensors
        ctx.weight.main_grad.index_add_(0, rows.squeeze(1), grad.squeeze(1) * learns.float())
        return gradient_placeholder(ctx.weight), None, None, None
