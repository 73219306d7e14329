"""Running transformers' language model up to its head, and finding out what it does to the head's logits."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from rlcore.families.any_decoder.attention import Attend, attending
from rlcore.families.any_decoder.building import Unsupported
from rlcore.kernels.logit_scaling import LogitScaling

_CACHE_NAMES = ("past_key_values", "cache_params", "state")
_TINY_LOGIT, _HUGE_LOGIT = 2.0**-12, 2.0**30


class _HeadReached(Exception):
    """Ends a forward pass before it makes logits for every token."""


def hidden_states(module: Any, ids: Tensor, **inputs: Tensor) -> Tensor:
    """[tokens, hidden] for ids [tokens]: the input of the head, or the output of a module that has no head."""
    head = module.get_output_embeddings()
    if head is None:
        output: Tensor = module(input_ids=ids[None], use_cache=False, **inputs)[0]
        return output.squeeze(0)
    reached: list[Tensor] = []

    def stop(_: Any, arguments: tuple[Tensor, ...]) -> NoReturn:
        reached.append(arguments[0])
        raise _HeadReached

    try:
        with head.register_forward_pre_hook(stop):
            module(input_ids=ids[None], use_cache=False, **inputs)
    except _HeadReached:
        return reached.pop().squeeze(0).to(head.weight.dtype)
    raise Unsupported("its forward pass does not call its output embedding")


def packed_hidden_states(module: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Likewise, for a module that was built with rlcore's attention."""
    # Without a padding mask, transformers would take each jump of the positions for the start of a sequence.
    present = torch.ones_like(ids, dtype=torch.bool)
    with attending(attend):
        return hidden_states(module, ids, position_ids=positions[None], attention_mask=present[None])


@torch.no_grad()
def logit_scaling(module: Any, attend: Attend) -> LogitScaling:
    """Passes known numbers off as the head's output, and fits a scale and a cap to the logits that they become.

    Configs name these two in many ways, and some models derive them from their sizes. `attend` is for one token.
    """
    head = module.get_output_embeddings()
    given = torch.linspace(-200, 200, len(head.weight), device=head.weight.device)
    given[0], given[1] = _TINY_LOGIT, _HUGE_LOGIT
    ids = torch.zeros((1, 1), dtype=torch.int64, device=given.device)
    with head.register_forward_hook(lambda *_: given.clone().view(1, 1, -1)), attending(attend):
        logits = module(input_ids=ids, use_cache=False).logits.flatten().float()
    scale, limit = float(logits[0]) / _TINY_LOGIT, float(logits[1])
    scaling = LogitScaling(scale, limit if limit < scale * _HUGE_LOGIT / 2 else None)
    if not (scale > 0 and logits.shape == given.shape and torch.allclose(scaling(given), logits, 1e-5, 1e-6)):
        raise Unsupported("it changes its logits in another way than by a scale and a soft cap")
    return scaling


@dataclass
class LoneSequence:
    """A sequence that is decoded by itself. Without `uses_cache`, each token repeats the whole forward pass."""

    module: Any
    uses_cache: bool
    ids: Tensor
    cache: dict[str, Any]  # transformers' own, under the name by which this model takes it
    logits: Tensor  # [vocabulary], of the next token

    @classmethod
    def of(cls, module: Any, ids: Tensor, *, uses_cache: bool) -> "LoneSequence":
        sequence = cls(module, uses_cache, ids[:0], {}, torch.empty(0))
        sequence.extend(ids)
        return sequence

    def branch(self) -> "LoneSequence":
        return LoneSequence(self.module, self.uses_cache, self.ids, copy.deepcopy(self.cache), self.logits)

    def extend(self, ids: Tensor) -> None:
        known, self.ids = len(self.ids), torch.cat([self.ids, ids])
        accepted = inspect.signature(self.module.forward).parameters
        inputs: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        if self.cache and "position_ids" in accepted:
            inputs["position_ids"] = torch.arange(known, len(self.ids), device=ids.device)[None]
        read = ids if self.cache else self.ids
        output = self.module(input_ids=read[None], use_cache=self.uses_cache, **self.cache, **inputs)
        self.logits = output.logits[0, -1].clone()  # a view would keep those of the whole prompt
        if self.uses_cache:
            self.cache = {name: output[name] for name in _CACHE_NAMES if name in output}
