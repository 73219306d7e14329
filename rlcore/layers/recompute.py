"""Selective recompute: the backward pass computes cheap tensors again, in place of keeping them.

A sublayer marks such a tensor where it makes it, with the function and the inputs that give it. When its
forward pass ends, every place in its autograd graph that kept a marked tensor gets that function in its stead. So the
code that uses the tensor, such as a linear layer, an adapter or the attention's kernel, needs to know nothing.

`torch.utils.checkpoint` cannot do this: it keeps a function's result for whoever uses it. Nor can hooks on all saved
tensors, through which Megatron's linear layers would get their weights back without their attributes.
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

Results = TypeVar("Results", bound=Tensor | tuple[Tensor, ...])


class _Call:
    """It runs when the backward pass first needs a result, and is freed with the results after their last use."""

    def __init__(self, function: Callable[..., Any], inputs: list["Tensor | _Dropped"]) -> None:
        self._function, self._inputs = function, inputs

    @functools.cached_property
    def results(self) -> tuple[Tensor, ...]:
        with torch.no_grad():
            inputs = (each.restored() if isinstance(each, _Dropped) else each for each in self._inputs)
            return _as_tuple(self._function(*inputs))


class _Mark(NamedTuple):
    call: _Call
    number: int  # among the call's results
    state: tuple[torch.dtype, int]


class _Dropped:
    """What stands in for a marked tensor, or for any view of it."""

    def __init__(self, mark: _Mark, view: Tensor) -> None:
        self._mark, self._place = mark, (view.shape, view.stride(), view.storage_offset())

    def restored(self) -> Tensor:
        return self._mark.call.results[self._mark.number].as_strided(*self._place)


_Marks = WeakKeyDictionary[UntypedStorage, _Mark]
_MARKS: ContextVar[_Marks | None] = ContextVar("marks", default=None)  # of the sublayer that is running


def recomputable(function: Callable[..., Results], *inputs: Tensor) -> Results:
    """`function(*inputs)`, which selective recompute calls again rather than keep its results.

    It keeps the inputs for that, so this pays where the backward pass needs them anyway, or they are small.
    """
    results = function(*inputs)
    mark_recomputable(results, function, *inputs)
    return results


def mark_recomputable(results: Results, function: Callable[..., Results], *inputs: Tensor) -> None:
    """For results that came about in another way, such as a fused kernel, and equal `function(*inputs)`."""
    if (marks := _MARKS.get()) is None:
        return
    call = _Call(function, [_dropped(marks, each) or each.detach() for each in inputs])
    for number, result in enumerate(_as_tuple(results)):
        if all(result.untyped_storage() is not each.untyped_storage() for each in inputs):  # a view costs nothing
            marks[result.untyped_storage()] = _Mark(call, number, _state(result))


def recomputing_selectively(sublayer: Callable[..., Results], *inputs: Tensor) -> Results:
    """`sublayer(*inputs)`, of whose activations the backward pass keeps none that is marked."""
    if not torch.is_grad_enabled():
        return sublayer(*inputs)
    marks = _Marks()
    token = _MARKS.set(marks)
    try:
        outputs = sublayer(*inputs)
    finally:
        _MARKS.reset(token)
    for saved in _saved_between(inputs, _as_tuple(outputs)):
        # One that has hooks belongs to a checkpoint.
        if saved.unpack_hook is None and saved.data is not None and _dropped(marks, saved.data):
            saved.register_hooks(functools.partial(_dropped, marks), _Dropped.restored)
    marks.clear()  # the hooks refer to it, and would keep each call's results as long as any of them lives
    return outputs


def _dropped(marks: _Marks, tensor: Tensor) -> _Dropped | None:
    mark = marks.get(tensor.untyped_storage())
    return _Dropped(mark, tensor) if mark and mark.state == _state(tensor) else None


def _state(tensor: Tensor) -> tuple[torch.dtype, int]:
    """A tensor that has been changed in place is no longer its function's result."""
    return tensor.dtype, tensor._version


def _saved_between(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Iterator[Any]:
    """Each `SavedTensor` of the operations that lead from the inputs to the outputs."""
    seen, waiting = {each.grad_fn for each in inputs}, [each.grad_fn for each in outputs]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += (earlier for earlier, _ in node.next_functions)
        for name in _saved_names(type(node)):
            yield from _as_tuple(getattr(node, name))


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)
