"""`train.recompute` in transformers' own modules."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# By the ends of their classes' names, which transformers gives alike in all models.
_NORM, _FEED_FORWARD = re.compile(r"Norm(Gated)?$"), re.compile(r"(mlp|moe|moeblock|feedforward|ffn)$", re.IGNORECASE)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")


def recompute_whole(layer: Module) -> None:
    _checkpoint(layer)


def recompute_selectively(layer: Module) -> None:
    """A norm then keeps only its input, and a feed-forward also the results of its products. Attention is untouched."""
    products = [getattr(torch.ops.aten, name).default for name in _PRODUCTS]
    for module in _cheap_modules(layer):
        if _NORM.search(type(module).__name__):
            _checkpoint(module)
        else:
            _checkpoint(module, context_fn=partial(create_selective_checkpoint_contexts, products))


def _cheap_modules(parent: Module) -> Iterator[Module]:
    for module in parent.children():
        name, attends = type(module).__name__, any("Attention" in type(each).__name__ for each in module.modules())
        if not attends and (_NORM.search(name) or _FEED_FORWARD.search(name)):
            yield module
        else:
            yield from _cheap_modules(module)


def _checkpoint(module: Module, **settings: Any) -> None:
    forward = module.forward

    def recomputed(*arguments: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **options)
        run = partial(forward, **options)
        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False, **settings)

    module.forward = recomputed
