"""What a model says and does so that its parameters can be sharded. `trainer/sharded_parameters.py` does the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Use(NamedTuple):
    """Some parameters, and the only methods that read them. They are gathered while one of those runs."""

    parameters: list[Tensor]
    methods: Sequence[tuple[Any, str]]  # an object, and the name of its method
    is_read_backward: bool = True  # the backward pass needs their values too

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Use":
        return cls(list(module.parameters()), [(module, "forward")])


def release(parameter: Tensor) -> None:
    """Frees a new parameter's memory and marks it for sharding, so that a rank never holds the whole model."""
    parameter.untyped_storage().resize_(0)
    vars(parameter).update(is_sharded=True)


def release_weights(module: torch.nn.Module) -> None:
    """All but the fixed tensors, which are small. Call it before LoRA freezes the others."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            release(parameter)


def is_sharded(parameter: Tensor) -> bool:
    return bool(vars(parameter).get("is_sharded"))


def on_gradient(parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    """`hook` gets each gradient that autograd makes for the parameter, and the parameter keeps none."""

    def take(leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            hook(gradient)

    parameter.register_post_accumulate_grad_hook(take)


@contextmanager
def separate_gradients(network: torch.nn.Module) -> Iterator[None]:
    """For one of several forward passes that share a backward pass. Its gradients go to `main_grad` at once.

    Autograd would keep a parameter's gradient until all of its uses had added theirs, and so the whole model's.
    """
    tables: list[Any] = [module._parameters for module in network.modules()]
    places = [(table, name, own) for table in tables for name, own in table.items() if own is not None]
    places = [(table, name, own) for table, name, own in places if is_sharded(own) and hasattr(own, "main_grad")]
    try:
        for table, name, own in places:
            table[name] = torch.nn.Parameter(own.detach())
            on_gradient(table[name], partial(_add_to_main_grad, own))
        yield
    finally:
        for table, name, own in places:
            table[name] = own


def _add_to_main_grad(parameter: Any, gradient: Tensor) -> None:
    parameter.main_grad.add_(gradient)
