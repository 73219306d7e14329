"""`parallel.shard_parameters`: PyTorch's `fully_shard` around each layer, the embedding and the head.

`fully_shard` would replace a module's parameters, and sum their gradients in bf16. But Megatron's layers and rlcore's
kernels need their own parameters, with their marks and an fp32 `main_grad`. So `fully_shard` gets one flat parameter
for each *unit*, and the model's parameters are views into its gathered form, which has memory only while the unit runs.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from rlcore.compat.fsdp import forget_forward_passes, reduce_scatter
from rlcore.models.sharding import Use, is_sharded, on_gradient
from rlcore.trainer.data_parallel import TrainedRange, reduce_gradients
from rlcore.weights.shards import FlatRange

_ALIGNMENT = 64  # elements; as in Megatron's buffers, so that products get their fast kernels


class _Caller(torch.nn.Module):
    """A module whose forward pass is any function, so that FSDP's hooks can surround that."""

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """FSDP sees only the inputs that get a gradient. It would copy the others' containers, which may be shared."""
        inputs = dict[int | str, Any](enumerate(args)) | kwargs
        names = [name for name, each in inputs.items() if isinstance(each, Tensor) and each.requires_grad]

        def bound(*tensors: Tensor) -> Any:
            own = inputs | dict(zip(names, tensors, strict=True))
            return function(*(own[place] for place in range(len(args))), **{name: own[name] for name in kwargs})

        return self(bound, *(inputs[name] for name in names))

    def forward(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """If a later layer changed a view in place, the hook that gathers for the backward pass would be lost."""
        output = function(*tensors)
        return tree_map_only(
            Tensor, lambda each: each.clone() if each.requires_grad and each._is_view() else each, output
        )


class Unit(_Caller):
    """Parameters that are gathered together. Each rank of `group` has an equal part of their concatenation."""

    def __init__(self, parameters: Sequence[Tensor], group: Any, *, is_trained: bool) -> None:
        super().__init__()
        *starts, size = accumulate((each.numel() + -each.numel() % _ALIGNMENT for each in parameters), initial=0)
        size += -size % (_ALIGNMENT * group.size())
        self.group, self.starts = group, dict(zip(parameters, starts, strict=True))
        (dtype,), device = {each.dtype for each in parameters}, parameters[0].device
        self.flat: Any = torch.nn.Parameter(torch.empty(size, dtype=dtype, device=device), requires_grad=is_trained)
        self.weights, whole = self._shard() if self.is_spread else (self.flat.detach(), self.flat)
        self._gathered = [whole]  # in a list, or the module would take it for a second parameter
        for parameter, view in self._views(whole.detach()):
            parameter.data = view
        if is_trained:
            self._whole_gradient = torch.empty(size, dtype=torch.float32, device=device)
            self.gradient = (
                torch.empty_like(self.weights, dtype=torch.float32) if self.is_spread else self._whole_gradient
            )
            for parameter, view in self._views(self._whole_gradient):
                vars(parameter).update(main_grad=view, grad_added_to_main_grad=False)
                on_gradient(parameter, partial(_add_unless_added, parameter))
        if self.is_spread:
            self._fsdp.reshard()
            if is_trained:
                self._reduce_in_fp32()

    @property
    def is_spread(self) -> bool:
        """Otherwise this rank has the only copy, as of its experts when EP spans all ranks."""
        return bool(self.group.size() > 1)

    def ranges(self, flat: Tensor) -> Iterator[FlatRange]:
        """The parts of the parameters that lie in `weights` or in `gradient`."""
        first = self.group.rank() * len(flat)
        for parameter, place in self.starts.items():
            start, stop = max(place, first), min(place + parameter.numel(), first + len(flat))
            if start < stop:
                yield FlatRange(parameter, start - place, flat[start - first : stop - first])

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Its hook follows FSDP's, so the gradient gets its memory only when the gather has freed its buffer."""
        output = super().run(function, *args, **kwargs)
        if self._gathered[0].requires_grad:
            for tensor in (each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad):
                tensor.register_hook(self._begin_backward)
        return output

    @property
    def _fsdp(self) -> Any:
        """`fully_shard` gives the module its further methods."""
        return self

    def _shard(self) -> tuple[Tensor, Tensor]:
        """This rank's part, and the gathered form. FSDP keeps both tensors, and only resizes the latter's storage."""
        fully_shard(self, mesh=DeviceMesh.from_group(self.group, self.flat.device.type), reshard_after_forward=True)
        with torch.no_grad():
            own = self.flat.to_local().detach()
        self._fsdp.unshard()
        return own, self.flat

    def _views(self, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return ((each, whole[start : start + each.numel()].view(each.shape)) for each, start in self.starts.items())

    def _reduce_in_fp32(self) -> None:
        self._gathered[0].grad_dtype = torch.float32
        self._whole_gradient.untyped_storage().resize_(0)
        self._fsdp.set_gradient_divide_factor(1.0)
        self._fsdp.set_force_sum_reduction_for_comms(True)
        self._fsdp.set_custom_reduce_scatter(_ReduceScatter(self._whole_gradient, self.gradient))
        on_gradient(self.flat, lambda rounded: None)

    def _begin_backward(self, _: Tensor) -> None:
        """Every rank then reduces a gradient for the whole unit, whichever parameters its tokens used."""
        if self._gathered[0].grad is None:
            self._whole_gradient.untyped_storage().resize_(self._whole_gradient.nbytes)
            self._gathered[0].grad = self._whole_gradient.zero_()


def _add_unless_added(parameter: Any, gradient: Tensor) -> None:
    """By the marks that Megatron's DDP goes by."""
    if not parameter.grad_added_to_main_grad or getattr(parameter, "zero_out_wgrad", False):
        parameter.main_grad.add_(gradient)


class _ReduceScatter:
    """FSDP's own, but it adds the result to an fp32 sum, before FSDP rounds it to the weights' dtype."""

    def __init__(self, whole: Tensor, total: Tensor) -> None:
        self._whole, self._total = whole, total

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        self._whole.untyped_storage().resize_(0)  # the input is a copy of it
        reduce_scatter(output_tensor, input_tensor, op, group)
        self._total.add_(output_tensor)


class _ScheduledChunk(torch.nn.Module):
    """A chunk as Megatron's schedules and its last reductions expect one: inside a data-parallel wrapper."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.config, self.ddp_config = module, module.config, DistributedDataParallelConfig()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def finish_grad_sync(self, **_: Any) -> None:
        """FSDP has done that at the end of each backward pass."""


class ShardedParameters:
    """Shards the parameters that the chunks have released. If they are trained, this is the model's `DataParallel`.

    All ranks that share them must run equally many forward and backward passes.
    """

    def __init__(self, chunks: Any, device: torch.device, *, is_trained: bool) -> None:
        self._is_trained, self._is_in_forward_pass = is_trained, False
        self._groups = {  # by whether they are for experts
            False: parallel_state.get_data_parallel_group(with_context_parallel=True),
            True: parallel_state.get_expert_data_parallel_group(),
        }
        self.unit_of: dict[Tensor, Unit] = {}
        self._root: Any = _Caller()  # it has no parameters, and tells FSDP where a pass begins and ends
        for chunk in chunks:
            self._shard(chunk.uses())
            for name in ("forward", "score"):
                setattr(chunk, name, partial(self._run_pass, getattr(chunk, name)))
        assert all(each in self.unit_of for each in chunks.parameters() if is_sharded(each)), "a parameter has no use"
        self.units = list(dict.fromkeys(self.unit_of.values()))
        self._root.units = torch.nn.ModuleList(unit for unit in self.units if unit.is_spread)
        fully_shard(self._root, mesh=DeviceMesh.from_group(self._groups[False], device.type))
        self.ddps = [_ScheduledChunk(chunk) for chunk in chunks]
        if is_trained:
            chunks[0].config.finalize_model_grads_func = self._finish_gradients

    def ranges(self) -> list[FlatRange]:
        """What this rank holds."""
        return [each for unit in self.units for each in unit.ranges(unit.weights)]

    def end_passes(self) -> None:
        """FSDP keeps a record of every forward pass until a backward pass follows, and for some none does."""
        forget_forward_passes(self._root)

    def trained_ranges(self) -> list[TrainedRange]:
        gradients = (each.values for unit in self.units for each in unit.ranges(unit.gradient))
        return [TrainedRange(*pair) for pair in zip(self.ranges(), gradients, strict=True)]

    def gradient_buffers(self) -> list[Tensor]:
        return [unit.gradient for unit in self.units]

    def zero_gradients(self) -> None:
        for gradient in self.gradient_buffers():
            gradient.zero_()
        for parameter in self.unit_of:
            vars(parameter).update(grad_added_to_main_grad=False)

    def share_weights(self) -> None:
        """Each pass gathers them."""

    def finish_gathering(self) -> None:
        """No gather outlasts a pass."""

    def _shard(self, uses: list[Use]) -> None:
        """While one use runs, the next one's units are gathered, in either direction."""
        units = [[unit for unit in self._units_for(use) if unit.is_spread] for use in uses]
        for use, own, before, after in zip(uses, units, [[], *units], [*units[1:], []], strict=False):
            for owner, name in use.methods:
                method = partial(self._run_prefetching, after, getattr(owner, name))
                for unit in own:
                    method = partial(unit.run, method)
                setattr(owner, name, method)
            for unit in own:  # of a tied embedding's two uses, the head's comes last and decides
                unit._fsdp.set_unshard_in_backward(use.is_read_backward)
                unit._fsdp.set_modules_to_backward_prefetch(before or [unit])  # an empty list would let FSDP guess

    def _units_for(self, use: Use) -> list[Unit]:
        """Experts have fewer copies than the rest of a layer. A tied embedding is one unit with two uses."""
        sharded = list(filter(is_sharded, use.parameters))
        for is_expert, group in self._groups.items():
            new = [each for each in sharded if each not in self.unit_of]
            if own := [each for each in new if getattr(each, "allreduce", True) != is_expert]:
                self.unit_of |= dict.fromkeys(own, Unit(own, group, is_trained=self._is_trained))
        return list(dict.fromkeys(self.unit_of[each] for each in sharded))

    def _run_pass(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_in_forward_pass = True
        try:
            return self._root(partial(function, *args, **kwargs))
        finally:
            self._is_in_forward_pass = False

    def _run_prefetching(self, following: list[Unit], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """FSDP's own forward prefetch would also run in a recomputed layer, and gather one that is done with."""
        for unit in following if self._is_in_forward_pass else []:
            unit._fsdp.unshard(async_op=True)
        return function(*args, **kwargs)

    def _finish_gradients(self, *args: Any, **options: Any) -> None:
        """The sums over TP and over stages take only this rank's parts, which its peers there hold too."""
        whole = {parameter: vars(parameter)["main_grad"] for parameter in self.unit_of}
        own = {each.weights.parameter: each.gradient for each in self.trained_ranges()}
        for parameter, unit in self.unit_of.items():
            vars(parameter)["main_grad"] = own.get(parameter, unit.gradient[:0])
        try:
            reduce_gradients(*args, **options)
        finally:
            for parameter, gradient in whole.items():
                vars(parameter)["main_grad"] = gradient
