"""The attention of transformers' own module in the built-in engine. Only ranks import this."""

from itertools import count

from rlcore.families.any_decoder.attention import Attend
from rlcore.layers.decoding import Decode, Prefill
from rlcore.layers.softmax_attention.decoding import attend_in_step


def in_step(step: Prefill | Decode) -> Attend:
    """The nth call of attention in a forward pass has the nth cache."""
    calls = count()
    return lambda query, key, value, *how: attend_in_step(query, key, value, step, next(calls), *how)
