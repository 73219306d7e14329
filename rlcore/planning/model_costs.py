"""The few numbers about a model on which the estimates of time rest."""

import math
from dataclasses import dataclass
from functools import cached_property

from rlcore.families.any_decoder.architecture import AnyDecoder
from rlcore.families.architecture import Architecture
from rlcore.layers.tensors import TensorRule

_SPREAD_OF_LOADS = 0.5  # the standard deviation of an expert's tokens, over their mean


@dataclass(frozen=True)
class ModelCosts:
    """FLOPs are those of one token's forward pass."""

    model: Architecture

    @cached_property
    def dense_weights(self) -> int:
        """The elements that every token meets: those of the layers without the routed experts, and the head's."""
        embedding = 0 if self.model.tied and not self.model.scalar else self.model.vocab * self.model.hidden
        return sum(elements_of(rule) for rule in self._rules if not rule.experts) - embedding

    @cached_property
    def expert_weights(self) -> int:
        return sum(elements_of(rule) for rule in self._rules if rule.experts)

    @cached_property
    def tensors(self) -> int:
        """As Hugging Face stores them."""
        return sum(len(rule.sources) * _instances(rule) for rule in self._rules)

    @cached_property
    def experts(self) -> int:
        """Of one layer."""
        return max(rule.experts for rule in self._rules)

    @cached_property
    def expert_share(self) -> float:
        """The part of them that one token goes to."""
        if isinstance(self.model, AnyDecoder):
            return self.model.expert_share
        return max(layer.feed_forward.experts_per_token for layer in self.model.decoder_layers) / (self.experts or 1)

    @cached_property
    def expert_layers(self) -> int:
        return len(self.model.expert_layers) or self.model.layers * bool(self.experts)

    @cached_property
    def expert_flops(self) -> float:
        return 2 * self.expert_weights * self.expert_share

    @cached_property
    def dense_flops(self) -> float:
        """Of the layers' other products."""
        return self.model.forward_flops(1, 0, 0) - self.expert_flops

    @cached_property
    def head_flops(self) -> int:
        return self.model.forward_flops(0, 0, 1)

    def attention_flops(self, context: float) -> int:
        """For a token that has `context` tokens before it. A window bounds them."""
        if (keys := round(context) + 1) not in self._attention_flops:
            self._attention_flops[keys] = self.model.forward_flops(1, keys, 0) - self.model.forward_flops(1, 0, 0)
        return self._attention_flops[keys]

    def unevenness(self, ep: int) -> float:
        """The expected tokens of the busiest among `ep` ranks' experts, over the mean. All ranks wait for that one."""
        return 1 + _SPREAD_OF_LOADS * math.sqrt(2 * math.log(ep) * ep / self.experts) if self.experts else 1

    @cached_property
    def _rules(self) -> list[TensorRule]:
        return self.model.tensor_rules()

    @cached_property
    def _attention_flops(self) -> dict[int, int]:
        return {}


def _instances(rule: TensorRule) -> int:
    return (len(rule.layers) or 1) * (rule.experts or 1)


def elements_of(rule: TensorRule) -> int:
    return math.prod(rule.shape) * _instances(rule)
