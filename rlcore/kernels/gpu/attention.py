"""Flash attention over a forest: its launches, and the tile sizes for each GPU. No key or value is ever copied."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlcore.core.forest import Forest
from rlcore.kernels.cases import Scoring
from rlcore.kernels.gpu import attention_kernels as kernels
from rlcore.kernels.gpu.attention_tiles import LARGEST_TILE, Tiling, token_table, work_by_keys, work_by_queries
from rlcore.kernels.gpu.sizes import power_of_two


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling  # of the backward pass that gives the queries' gradient
    keys: Tiling  # of the one that gives those of the keys and values


# By the widest head that they take. None spills a register. Apart from Hopper's, they fit into 99 KiB of shared memory.
HOPPER = {
    64: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)),
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    256: Tilings(Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2)),
}
OTHER_GPUS = {
    64: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
    128: Tilings(Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 2), Tiling(64, 32, 8, 2)),
    256: Tilings(Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(32, 16, 8, 2)),
}
# Exact fp32 products do not run on the tensor cores, and need many registers.
FP32 = {
    64: Tilings(Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1)),
    128: Tilings(Tiling(32, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(32, 16, 8, 1)),
    256: Tilings(Tiling(16, 16, 8, 2), Tiling(16, 16, 8, 2, 255), Tiling(16, 16, 8, 2)),
}


def attend(query: Tensor, key: Tensor, value: Tensor, forest: Forest, scoring: Scoring) -> Tensor:
    output: Tensor = _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), forest, scoring)
    return output


def tilings_for(query: Tensor) -> Tilings:
    width = max(64, power_of_two(query.shape[-1]))
    if query.dtype == torch.float32 or width > 256:
        return FP32[min(width, 256)]
    return (HOPPER if torch.cuda.get_device_properties(query.device).major == 9 else OTHER_GPUS)[width]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, forest: Forest, scoring: Scoring) -> Tensor:
        tiling, table = tilings_for(query).forward, token_table(forest, query.device)
        output = torch.empty_like(query)
        log_sums = query.new_empty((query.shape[1], _padded(len(query))), dtype=torch.float32)
        work = work_by_queries(forest, tiling, scoring.window, query.device)
        kernels.attention_forward[len(work.jobs) * query.shape[1] // key.shape[1], key.shape[1]](
            query, key, value, output, log_sums, *work[:2], **_shared(query, key, table, scoring, tiling)
        )
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.forest, ctx.scoring = forest, scoring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, log_sums), forest, scoring = ctx.saved_tensors, ctx.forest, ctx.scoring
        tilings, table, device = tilings_for(query), token_table(forest, query.device), query.device
        (tokens, kv_heads, head_dim), group = key.shape, query.shape[1] // key.shape[1]
        grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))
        inputs = query, key, value, grad.contiguous(), log_sums, torch.empty_like(log_sums)

        work = work_by_queries(forest, tilings.queries, scoring.window, device)
        kernels.attention_backward_queries[len(work.jobs) * group, kv_heads](
            *inputs, output, grad_query, *work[:2], **_shared(query, key, table, scoring, tilings.queries)
        )

        work = work_by_keys(forest, tilings.keys, scoring.window, kv_heads, device)
        parts = log_sums.new_empty((max(1, work.parts), 2, tilings.keys.own, kv_heads, head_dim))
        kernels.attention_backward_keys[len(work.jobs), kv_heads](
            *inputs, grad_key, grad_value, parts, *work[:2], **_shared(query, key, table, scoring, tilings.keys)
        )
        if work.parts:
            width = kv_heads * head_dim
            kernels.sum_parts[len(work.splits), tilings.keys.own](
                parts, work.splits, grad_key, grad_value, tokens, tilings.keys.own, width, power_of_two(width)
            )
        return grad_query, grad_key, grad_value, None, None


def _padded(rows: int) -> int:
    return rows + -rows % LARGEST_TILE


def _shared(query: Tensor, key: Tensor, table: Tensor, scoring: Scoring, tiling: Tiling) -> dict[str, Any]:
    """The arguments that all three kernels take."""
    tokens, kv_heads, head_dim = key.shape
    return {
        "table": table,
        "tokens": tokens,
        "padded_tokens": table.shape[1],
        "rows": len(query),
        "padded_rows": _padded(len(query)),
        "scale": scoring.scale * math.log2(math.e),  # the kernels use powers of 2
        "window": scoring.window,
        "KV_HEADS": kv_heads,
        "GROUP": query.shape[1] // kv_heads,
        "DIM": head_dim,
        "PADDED": max(16, power_of_two(head_dim)),
        "OWN": tiling.own,
        "STEP": tiling.step,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "maxnreg": tiling.registers,
    }
