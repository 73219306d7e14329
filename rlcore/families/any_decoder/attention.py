"""The attention that rlcore registers with transformers. It attends over a forest, or through the engine's cache.

A model asks transformers for a mask once in each forward pass, and hands it to its layers. rlcore's mask function
returns a `Mask` object in place of a tensor. That object tells the attention function the layer's window and what
to attend over, also when a backward pass recomputes the layer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.core.forest import Forest
from rlcore.kernels.cases import Scoring
from rlcore.kernels.passes import PLAIN, Passes, passes_for

FOREST = "rlcore_forest"  # the name of this attention in transformers

# From queries [tokens, heads, width], and keys and values [tokens, kv_heads, width], to a result like the queries.
Attend = Callable[[Tensor, Tensor, Tensor, Scoring, Passes], Tensor]

_ATTEND: ContextVar[Attend] = ContextVar("attend")
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class NotPackable(Exception):
    """The model's attention does something that attention over a forest does not."""


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(FOREST, _attention)
    AttentionMaskInterface.register(FOREST, _mask)


def over(forest: Forest) -> Attend:
    return lambda query, key, value, scoring, passes: passes.attend(query, key, value, forest, scoring)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """For the forward passes that begin inside the block."""
    token = _ATTEND.set(attend)
    try:
        yield
    finally:
        _ATTEND.reset(token)


def has_fused_form(width: int, scoring: Scoring) -> bool:
    return not scoring.cap and width % 16 == 0 and width <= 256


@dataclass(frozen=True)
class Mask:
    attend: Attend
    sees: Callable[..., Tensor]  # transformers' rule, from a batch, a head, a query's place and a key's
    window: int | None

    def __getitem__(self, _: object) -> NoReturn:
        raise NotPackable("its layers edit the attention mask, as sparse attention does")

    @cached_property
    def is_causal_window(self) -> bool:
        """Whether the rule is no more than causality and the window. Attention in chunks has a size too."""
        edge = self.window or 1
        queries, keys, zero = torch.arange(edge - 1, edge + 2)[:, None], torch.arange(edge + 3), torch.tensor(0)
        expected = (keys <= queries) & (keys > queries - edge) if self.window else keys <= queries
        return bool((self.sees(zero, zero, queries, keys) == expected).all())


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(_ATTEND.get(), mask_function, local_size)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]. `s_aux` holds each head's sink."""
    if not isinstance(attention_mask, Mask) or not attention_mask.is_causal_window:
        raise NotPackable("its attention has a mask that is neither causal nor a sliding window")
    if extra := [name for name, each in others.items() if isinstance(each, Tensor) and name not in _HARMLESS_TENSORS]:
        raise NotPackable(f"its attention takes {extra[0]}")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise NotPackable("its attention has other keys than one for each token")
    scoring = Scoring(query.shape[3] ** -0.5 if scaling is None else float(scaling), attention_mask.window, softcap)
    width = max(query.shape[3], value.shape[3])  # in latent attention, the values are narrower
    heads = [_by_token(each.to(value.dtype), width) for each in (query, key, value)]
    passes = passes_for(value) if has_fused_form(width, scoring) else PLAIN
    if s_aux is not None:  # only the plain forms have sinks
        attend, attend_cached = (partial(each, sinks=s_aux) for each in (PLAIN.attend, PLAIN.attend_cached))
        passes = replace(PLAIN, attend=attend, attend_cached=attend_cached)
    context = attention_mask.attend(heads[0], heads[1], heads[2], scoring, passes)
    return context[None, :, :, : value.shape[3]].contiguous(), None


def _by_token(heads: Tensor, width: int) -> Tensor:
    by_token = heads.squeeze(0).transpose(0, 1)
    return (functional.pad(by_token, (0, width - heads.shape[3])) if heads.shape[3] < width else by_token).contiguous()
