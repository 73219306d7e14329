"""The form of each pass that this process uses."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from rlcore.kernels import plain, plain_attention, plain_decoding, plain_delta_rule


@dataclass(frozen=True)
class Passes:
    """A fused form takes and returns the same as the plain one, which describes it."""

    norm: Callable[..., tuple[Tensor, Tensor]] = plain.norm
    norm_backward: Callable[..., tuple[Tensor, Tensor]] = plain.norm_backward
    gate: Callable[..., Tensor] = plain.gate
    gate_backward: Callable[..., Tensor] = plain.gate_backward
    rotate: Callable[..., tuple[Tensor, Tensor, Tensor]] = plain.rotate
    rotate_backward: Callable[..., tuple[Tensor, Tensor | None, Tensor | None]] = plain.rotate_backward
    logit_sums: Callable[..., Tensor] = plain.logit_sums
    logit_sums_backward: Callable[..., Tensor] = plain.logit_sums_backward
    linear: Callable[..., Tensor] = functional.linear  # of hidden states [tokens, inputs]
    add_product: Callable[..., Tensor] = plain.add_product
    attend: Callable[..., Tensor] = plain_attention.attend  # autograd differentiates this and the next
    delta_rule: Callable[..., tuple[Tensor, Tensor]] = plain_delta_rule.delta_rule
    attend_cached: Callable[..., Tensor] = plain_decoding.attend_cached  # for the built-in engine


PLAIN = Passes()
IN_USE: dict[str, Passes] = {}  # by the type of device; `rlcore.kernels.fusing` fills it


def passes_for(tensor: Tensor) -> Passes:
    return IN_USE.get(tensor.device.type, PLAIN)
