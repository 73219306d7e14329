"""What the kinds of layer share in the trainer: the pack's structure, the norm, and split linear layers with LoRA."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel as tp
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import linear

from rlcore.compat.megatron import gradient_placeholder
from rlcore.core.forest import Forest
from rlcore.kernels.cases import Norming
from rlcore.kernels.passes import passes_for
from rlcore.layers.context_parallel import ContextSplit
from rlcore.layers.kind import SharedByLayers
from rlcore.layers.recompute import mark_recomputable

_PLAIN_LINEAR = {"init_method": lambda weight: None, "bias": False, "skip_bias_add": True, "is_expert": False}


@dataclass
class Routing:
    """What this rank's routers did with one pack, by the layer's number. Recompute only writes the same again."""

    assignments: dict[int, Tensor] = field(default_factory=dict)  # [experts]
    losses: dict[int, Tensor] = field(default_factory=dict)  # its part of the load-balancing loss


@dataclass(kw_only=True)
class PackStructure(PackedSeqParams, SharedByLayers):
    """What the layers know about a pack, beside its hidden states.

    It reaches a mixer as `packed_seq_params`, the one argument that Megatron's recompute lets through untouched.
    """

    forest: Forest  # of the whole pack
    context: ContextSplit  # this CP rank's tokens of it, which are those that the layers get
    positions: Tensor  # [own tokens]: the forest's, on the device
    sample_counts: Tensor  # [own tokens]: how many samples contain each token; 0 for padding
    loss_share: float = 0.0  # of the mini-batch's load-balancing loss
    # By layer, the engine's experts [the router's tokens, experts per token]; -1 for a token that routes freely.
    routes: dict[int, Tensor] = field(default_factory=dict)
    routing: Routing = field(default_factory=Routing)


class SublayerSpec(NamedTuple):
    """How Megatron builds a sublayer."""

    norm: Any  # the module class of the norm before it
    module: Any  # a `ModuleSpec`, or a builder
    after_build: Callable[[Any], None] = lambda layer: None  # gets the `TransformerLayer` that holds it


class Modules(NamedTuple):
    """The classes of split linear layers that `train.kernels` chooses. A checkpoint's keys are the same with all."""

    column: Any  # only for a sublayer's first linear layer, because it may contain the norm before it
    norm_before_column: Any
    row: Any
    normed_row: Any  # with a norm of its output


@functools.cache
def linear_modules(transformer_engine: bool) -> Modules:
    if not transformer_engine:
        return Modules(ColumnLinear, RMSNorm, RowLinear, _with_output_norm(RowLinear))
    from megatron.core.extensions.transformer_engine import TELayerNormColumnParallelLinear, TERowParallelLinear

    normed_row = _with_output_norm(TERowParallelLinear)
    return Modules(TELayerNormColumnParallelLinear, IdentityOp, TERowParallelLinear, normed_row)


class RMSNorm(torch.nn.Module):
    """RMSNorm, fused with the residual sum before it. Megatron's own wrapper of a norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.norming = Norming(eps, float(config.layernorm_zero_centered_gamma))
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Each TP rank then sees other tokens, and the mark makes Megatron sum their gradients.
        vars(self.weight).update(sequence_parallel=config.sequence_parallel)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.of_sum(hidden, None)[1]

    def of_sum(self, hidden: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """The new residual stream, and its norm. The gradients of both meet in one kernel."""
        summed, normed = _Norm.apply(hidden, update, self.weight, self.norming)
        mark_recomputable(normed, self.forward, summed)
        return summed, normed


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, update: Tensor | None, weight: Tensor, norming: Norming
    ) -> tuple[Tensor, Tensor]:
        summed, normed = passes_for(hidden).norm(hidden, update, weight, norming)
        ctx.save_for_backward(summed)
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.norming = weight, norming
        return summed, normed

    @staticmethod
    def backward(ctx: Any, grad_summed: Tensor | None, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        (summed,), weight = ctx.saved_tensors, ctx.weight
        grad, grad_weight = passes_for(summed).norm_backward(grad_summed, grad_normed, summed, weight, ctx.norming)
        return grad, grad if ctx.needs_input_grad[1] else None, accumulated(weight, grad_weight), None


def accumulated(weight: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Adds an fp32 gradient to the weight's own, unrounded. A backward pass returns the result for that weight."""
    if not weight.requires_grad:
        return None
    vars(weight)["main_grad"].add_(gradient)
    return gradient_placeholder(weight)


class Adapter(torch.nn.Module):
    """A LoRA adapter. It adds `scale` x B x A to the weight of one Hugging Face linear layer.

    If that weight, `like`, is a stack of experts' weights, so are the factors.
    """

    def __init__(self, rank: int, inputs: int, outputs: int, scale: float, like: Tensor) -> None:
        super().__init__()
        self.scale = scale
        self.a = torch.nn.Parameter(like.new_empty(*like.shape[:-2], rank, inputs))
        self.b = torch.nn.Parameter(like.new_empty(*like.shape[:-2], outputs, rank))
        self.replacement: tuple[Tensor, ...] | None = None  # other factors, or () for none, in place of its own

    @property
    def factors(self) -> tuple[Tensor, ...]:
        return (self.a, self.b) if self.replacement is None else self.replacement


class AdaptableLinear(torch.nn.Module):
    """A split linear layer that can have LoRA adapters.

    One factor of an adapter is split like the weight, and every TP rank has all of the other.
    """

    split_axis: int
    weight: Tensor
    sequence_parallel: bool
    tp_group: Any
    config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.adapters: Any = torch.nn.ModuleDict()  # by the part of the fused layer that each adapts

    def _add(self, part: int, adapter: Adapter) -> None:
        self.adapters[str(part)] = adapter
        split, whole = (adapter.b, adapter.a) if self.split_axis == 0 else (adapter.a, adapter.b)
        vars(split).update(tensor_model_parallel=True, partition_dim=self.split_axis)
        # Each TP rank then sees other tokens, and the mark makes Megatron sum their gradients.
        vars(whole).update(sequence_parallel=self.sequence_parallel)

    def _active_adapters(self) -> list[tuple[int, float, tuple[Tensor, ...]]]:
        return [(int(part), each.scale, each.factors) for part, each in self.adapters.items() if each.factors]

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """A tensor without an axis here would be saved as if every TP rank had the same."""
        factor = "b" if self.split_axis == 0 else "a"
        split = ["weight", *(f"adapters.{part}.{factor}" for part in self.adapters)]
        if self.split_axis == 0:
            split.append("bias")
        axes = dict.fromkeys(split, self.split_axis)
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True), prefix, axes, sharded_offsets, **groups
        )


class ColumnLinear(AdaptableLinear, tp.ColumnParallelLinear):
    split_axis = 0

    def adapt(self, part: int, rank: int, scale: float, widths: list[int]) -> None:
        """Its output holds runs of these `widths`, one for each part, and may repeat them."""
        self._widths = widths
        outputs = len(self.weight) // sum(widths) * widths[part]
        self._add(part, Adapter(rank, self.weight.shape[1], outputs, scale, self.weight))

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        output, bias = super().forward(hidden, *args, **kwargs)
        if not (adapters := self._active_adapters()):
            return output, bias
        a = torch.cat([scale * a for _, scale, (a, _) in adapters])  # so that one collective serves them all
        if self.sequence_parallel:
            low = tp.gather_from_sequence_parallel_region(linear(hidden, a), group=self.tp_group)
        else:
            low = tp.copy_to_tensor_model_parallel_region(linear(hidden, a), group=self.tp_group)
        repeats = len(self.weight) // sum(self._widths)
        parts = list(output.unflatten(-1, (repeats, -1)).split(self._widths, dim=-1))
        for (part, _, (_, b)), own in zip(adapters, low.chunk(len(adapters), dim=-1), strict=True):
            parts[part] = parts[part] + linear(own, b).unflatten(-1, (repeats, -1))
        return torch.cat(parts, dim=-1).flatten(-2), bias


class RowLinear(AdaptableLinear, tp.RowParallelLinear):
    split_axis = 1

    def adapt(self, part: int, rank: int, scale: float, widths: list[int]) -> None:
        self._add(part, Adapter(rank, self.weight.shape[1], len(self.weight), scale, self.weight))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        output, bias = super().forward(hidden)
        for _, scale, (a, b) in self._active_adapters():
            low = linear(hidden, scale * a)
            if self.sequence_parallel:
                low = tp.reduce_scatter_to_sequence_parallel_region(low, group=self.tp_group)
            else:
                low = tp.reduce_from_tensor_model_parallel_region(low, group=self.tp_group)
            output = output + linear(low, b)
        return output, bias


class ReplicatedLinear(MegatronModule):
    """A small linear layer without a bias, of which every TP rank has all. It can have a LoRA adapter."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        self.adapters: Any = torch.nn.ModuleDict()
        self._mark_weights()

    def adapt(self, part: int, rank: int, scale: float, widths: list[int]) -> None:
        self.adapters[str(part)] = Adapter(rank, self.weight.shape[1], len(self.weight), scale, self.weight)
        self._mark_weights()

    def forward(self, hidden: Tensor) -> Tensor:
        output = linear(hidden, self.weight)
        for adapter in (each for each in self.adapters.values() if each.factors):
            a, b = adapter.factors
            output = output + linear(linear(hidden, adapter.scale * a), b)
        return output

    def _mark_weights(self) -> None:
        """Under sequence parallelism TP ranks see other tokens, and the mark makes Megatron sum their gradients."""
        for weight in self.parameters():
            vars(weight).update(sequence_parallel=self.config.sequence_parallel)


def column_linear(kind: Any, config: TransformerConfig, inputs: int, outputs: int) -> Any:
    """Without a bias. `kind` is a class such as `Modules.column`, and the sizes are those of the whole layer."""
    return kind(inputs, outputs, config=config, gather_output=False, **_PLAIN_LINEAR)


def row_linear(kind: Any, config: TransformerConfig, inputs: int, outputs: int) -> Any:
    return kind(inputs, outputs, config=config, input_is_parallel=True, **_PLAIN_LINEAR)


def _with_output_norm(row: Any) -> Any:
    class Normed(row):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.post_layernorm = RMSNorm(self.config, len(self.weight), self.config.layernorm_epsilon)

        def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
            output, bias = super().forward(hidden)
            return self.post_layernorm(output if bias is None else output + bias), None

    return Normed
