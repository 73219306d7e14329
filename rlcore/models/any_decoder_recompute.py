"""`train.recompute` in transformers' own modules."""

import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

# By the ends of their classes' names, which transformers gives alike in all models.
_NORM, _FEED_FORWARD = re.compile(r"Norm(Gated)?$"), re.compile(r"(mlp|moe|moeblock|feedforward|ffn)$", re.IGNORECASE)
_PRODUCTS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")}


def recompute_whole(layer: Module) -> None:
    _checkpoint(layer)


def recompute_selectively(layer: Module) -> None:
    """A norm then keeps only its input, and a feed-forward also the results of its products. Attention is untouched."""
    for module in _cheap_modules(layer):
        if _NORM.search(type(module).__name__):
            _checkpoint(module)
        else:
            _checkpoint(module, context_fn=_keeping_products)


def _cheap_modules(parent: Module) -> Iterator[Module]:
    for module in parent.children():
        name, attends = type(module).__name__, any("Attention" in type(each).__name__ for each in module.modules())
        if not attends and (_NORM.search(name) or _FEED_FORWARD.search(name)):
            yield module
        else:
            yield from _cheap_modules(module)


class _Products(TorchDispatchMode):
    """Keeps the result of each product, or in the repeated pass hands those out again.

    PyTorch's own selective checkpoint fails if a result is changed in place, as by GPT-OSS's experts.
    """

    def __init__(self, kept: deque[Tensor], is_repeated: bool) -> None:
        super().__init__()
        self._kept, self._is_repeated = kept, is_repeated

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_repeated:
            return self._kept.popleft() if operation in _PRODUCTS else operation(*args, **kwargs)
        if operation._schema.is_mutable and isinstance(changed := kwargs.get("out", args[0]), Tensor):
            for place, product in enumerate(list(self._kept)):
                if product.untyped_storage() is changed.untyped_storage():
                    self._kept[place] = product.clone()
        result = operation(*args, **kwargs)
        if operation in _PRODUCTS:
            self._kept.append(result.detach())
        return result


def _keeping_products() -> tuple[_Products, _Products]:
    kept = deque[Tensor]()
    return _Products(kept, is_repeated=False), _Products(kept, is_repeated=True)


def _checkpoint(module: Module, **settings: Any) -> None:
    forward = module.forward

    def recomputed(*arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **options)
        run = partial(forward, **options)
        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False, **settings)

    module.forward = recomputed
