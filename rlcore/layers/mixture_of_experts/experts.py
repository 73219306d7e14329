"""A rank's experts. Each of their two linear layers is one parameter, [experts, outputs, inputs]."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor
from torch.nn.functional import grouped_mm

from rlcore.compat.megatron import gradient_placeholder
from rlcore.core.devices import on_device
from rlcore.kernels.passes import passes_for
from rlcore.layers.recompute import recomputable
from rlcore.layers.training import Adapter

_ALIGNMENT = 16  # bytes, of every row of a grouped product
_OUTPUTS, _INPUTS = 0, 1  # the axes of one expert's matrix


class GroupedExperts(MegatronModule):
    """Gated MLPs without biases. Megatron's dispatcher gathers tokens over the experts' TP, and sums the outputs."""

    def __init__(
        self, count: int, config: TransformerConfig, submodules: MLPSubmodules, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        hidden, ffn = config.hidden_size, config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.activation = submodules.activation_func(config)
        # These names make the keys of Megatron's checkpoints.
        self.experts: Any = torch.nn.ModuleDict(
            {
                "linear_fc1": StackedLinear(config, pg_collection, (count, 2 * ffn, hidden), _OUTPUTS, parts=2),
                "linear_fc2": StackedLinear(config, pg_collection, (count, hidden, ffn), _INPUTS),
            }
        )

    def forward(self, hidden: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`hidden` [tokens, hidden] and the router's `weights` [tokens] go by expert; `counts` is on the CPU."""
        sizes: list[int] = counts.tolist()
        inner = recomputable(_weighted, self.activation(self.experts.linear_fc1(hidden, sizes)), weights)
        return self.experts.linear_fc2(inner, sizes), None

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        return {
            key: entry
            for name, linear in self.experts.items()
            for key, entry in linear.sharded_state_dict(f"{prefix}experts.{name}.", sharded_offsets).items()
        }


def _weighted(inner: Tensor, weights: Tensor) -> Tensor:
    return (inner * weights.unsqueeze(-1)).to(inner.dtype)


class StackedLinear(torch.nn.Module):
    """The same linear layer of each expert. It can have LoRA adapters, whose factors are stacked too.

    The experts' TP splits `split_axis` of each matrix. A matrix's rows may be several `parts`, each split by itself.
    """

    def __init__(
        self, config: TransformerConfig, groups: Any, shape: tuple[int, int, int], split_axis: int, parts: int = 1
    ) -> None:
        super().__init__()
        self._groups, self._split_axis, self._parts = groups, split_axis, parts
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        self.adapters: Any = torch.nn.ModuleDict()  # by the part that each adapts
        vars(self.weight).update(tensor_model_parallel=True, partition_dim=1 + split_axis)

    def adapt(self, part: int, rank: int, scale: float, widths: list[int]) -> None:
        """One factor is split like the weight, and every rank of the experts' TP has all of the other."""
        _, outputs, inputs = self.weight.shape
        self.adapters[str(part)] = adapter = Adapter(rank, inputs, outputs // self._parts, scale, self.weight)
        split, whole = (adapter.b, adapter.a) if self._split_axis == _OUTPUTS else (adapter.a, adapter.b)
        vars(split).update(tensor_model_parallel=True, partition_dim=1 + self._split_axis)
        # For the gradient's norm, Megatron would look for its copies in the attention's TP group.
        vars(whole).update(tensor_model_parallel=True, shared=self._groups.expt_tp.rank() > 0)

    def forward(self, hidden: Tensor, sizes: Sequence[int]) -> Tensor:
        output = grouped_linear(hidden, sizes, self.weight)
        if not (adapters := {int(part): each for part, each in self.adapters.items() if each.factors}):
            return output
        parts = list(output.chunk(self._parts, -1))
        summing_gradients = partial(tensor_parallel.copy_to_tensor_model_parallel_region, group=self._groups.expt_tp)
        for part, adapter in adapters.items():
            a, b = adapter.factors
            a, b = (summing_gradients(a), b) if self._split_axis == _OUTPUTS else (a, summing_gradients(b))
            parts[part] = parts[part] + grouped_linear(grouped_linear(hidden, sizes, adapter.scale * a), sizes, b)
        return torch.cat(parts, -1) if self._parts > 1 else parts[0]

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any) -> dict[str, ShardedTensorFactory]:
        """In Megatron's checkpoints, all experts of a layer form one tensor. Each matrix or part is a shard of it."""
        groups, entries = self._groups, {}
        split_factor = ".b" if self._split_axis == _OUTPUTS else ".a"
        for name, parameter in self.named_parameters():
            is_split = name == "weight" or name.endswith(split_factor)
            shards = partial(self._shards, sharded_offsets, is_split, self._parts if name == "weight" else 1)
            replica = 0, 0 if is_split else groups.expt_tp.rank(), groups.expt_dp.rank()
            merged = partial(_merged, parameter.shape)
            entries[prefix + name] = ShardedTensorFactory(prefix + name, parameter, shards, merged, replica)
        return entries

    def _shards(
        self, offsets: Any, is_split: bool, parts: int, key: str, stack: Tensor, replica: Any, _: None
    ) -> list[ShardedTensor]:
        ep, tp, axes, shards = self._groups.ep, self._groups.expt_tp, len(offsets) + 1, []
        for local, matrix in enumerate(stack):
            expert = len(offsets), ep.rank() * len(stack) + local, ep.size() * len(stack)
            for part, rows in enumerate(matrix.chunk(parts)):
                split = [(axes + self._split_axis, part * tp.size() + tp.rank(), parts * tp.size())] if is_split else []
                at = *offsets, expert, *split
                shards.append(
                    ShardedTensor.from_rank_offsets(key, rows, *at, replica_id=replica, prepend_axis_num=axes)
                )
        return shards


def _merged(shape: torch.Size, shards: list[Tensor]) -> Tensor:
    return torch.cat(shards).view(shape)


def has_grouped_kernel(hidden: Tensor) -> bool:
    """Older GPUs would get PyTorch's loop over the experts."""
    return hidden.is_cuda and hidden.dtype == torch.bfloat16 and torch.cuda.get_device_capability(hidden.device)[0] >= 9


def grouped_linear(hidden: Tensor, sizes: Sequence[int], stack: Tensor) -> Tensor:
    """The first `sizes[0]` rows of `hidden` go through `stack[0]`, the next `sizes[1]` through `stack[1]`, and so on.

    In bf16 on a recent GPU, one grouped product serves them all.
    """
    is_aligned = not any(size * stack.itemsize % _ALIGNMENT for size in (*stack.shape[1:], stack.storage_offset()))
    is_grouped = has_grouped_kernel(hidden) and is_aligned and len(hidden) > 0
    ends = on_device(np.cumsum(sizes, dtype=np.int32), hidden.device) if is_grouped else None
    runs = [slice(*rows) for rows in pairwise(accumulate(sizes, initial=0))]
    busy = {expert: rows for expert, rows in enumerate(runs) if rows.stop > rows.start}
    output: Tensor = _GroupedLinear.apply(hidden.contiguous(), stack, busy, ends)
    return output


class _GroupedLinear(torch.autograd.Function):
    """`busy` has the rows of each expert that got any. Without the `ends` of all experts' rows, it loops over those."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, stack: Tensor, busy: dict[int, slice], ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, ends)
        ctx.stack, ctx.busy = stack, busy
        if ends is not None:
            return grouped_mm(hidden, stack.mT, offs=ends)
        output = hidden.new_empty((len(hidden), stack.shape[1]))
        for expert, rows in busy.items():
            output[rows] = passes_for(hidden).linear(hidden[rows], stack[expert])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, ends), stack, grad = ctx.saved_tensors, ctx.stack, grad.contiguous()
        if ends is not None:
            grad_hidden = grouped_mm(grad, stack, offs=ends)
        else:
            grad_hidden = grad.new_empty((len(grad), stack.shape[2]))
            for expert, rows in ctx.busy.items():
                torch.mm(grad[rows], stack[expert], out=grad_hidden[rows])
        if hidden is None:  # LoRA freezes the weights
            return grad_hidden, None, None, None
        # The grouped product cannot add to fp32 numbers. An adapter's factor may be no parameter, but derive from one.
        has_buffer = hasattr(stack, "main_grad")
        total = stack.main_grad if has_buffer else torch.zeros_like(stack, dtype=torch.float32)
        for expert, rows in ctx.busy.items():
            passes_for(grad).add_product(total[expert], grad[rows].T, hidden[rows])
        return grad_hidden, gradient_placeholder(stack) if has_buffer else total.to(stack.dtype), None, None
