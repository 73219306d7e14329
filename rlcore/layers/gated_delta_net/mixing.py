"""What a gated delta net computes between its two projections. The trainer and the built-in engine share it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rlcore.core.devices import on_device
from rlcore.core.forest import Forest
from rlcore.kernels.forest_plans import once_per_forest
from rlcore.kernels.passes import passes_for
from rlcore.kernels.plain_delta_rule import DeltaInputs
from rlcore.layers.gated_delta_net.kind import GatedDeltaNet

Result = TypeVar("Result")

_LEAST_SQUARED_LENGTH = 1e-6  # is added before a query or a key is scaled to a length of 1


class Projected(NamedTuple):
    """Views of the input projection. Each is [tokens, key_heads, channels]."""

    unconvolved: Tensor
    gate: Tensor
    strength: Tensor
    decay: Tensor


class Mixing(NamedTuple):
    """The layer's small weights on one rank."""

    kind: GatedDeltaNet
    filters: Tensor
    log_rate: Tensor
    step_bias: Tensor
    norm_weight: Tensor
    eps: float

    def split(self, projection: Tensor) -> Projected:
        kind = self.kind
        widths = [sum(kind.convolved), kind.group * kind.value_dim, kind.group, kind.group]
        return Projected(*projection.view(len(projection), -1, sum(widths)).split(widths, -1))

    def along_forest(self, projected: Projected, forest: Forest) -> tuple[Tensor, Tensor]:
        """The output [tokens, channels], and the delta rule's state at the end of each of the forest's segments."""
        plan = plan_recurrence(forest, self.kind.taps, projected.gate.device)
        inputs = _recomputed(lambda *own: self.inputs(Projected(*own), plan.earlier(own[0])), *projected)
        output, states = _level_by_level(inputs, plan)
        return _recomputed(self.gated_norm, output, projected.gate), states

    def inputs(self, projected: Projected, earlier: Iterable[Tensor]) -> DeltaInputs:
        """`earlier` has `projected.unconvolved` of each token's parent, then of its grandparent, and so on."""
        kind, dtype = self.kind, projected.gate.dtype
        newest, *older = self.filters.float().view(-1, sum(kind.convolved), kind.taps).unbind(-1)[::-1]
        convolved = projected.unconvolved * newest
        for tokens, tap in zip(earlier, older, strict=True):
            convolved = torch.addcmul(convolved, tokens, tap)
        query, key, value = functional.silu(convolved).split(list(kind.convolved), -1)
        step = functional.softplus(projected.decay.flatten(1).float() + self.step_bias)
        return DeltaInputs(
            query=_scaled_to(kind.key_dim**-0.5, query).to(dtype),
            key=_scaled_to(1.0, key).to(dtype),
            value=value.to(dtype).reshape(len(value), -1, kind.value_dim),
            decay=-self.log_rate.float().exp() * step,
            strength=projected.strength.flatten(1).float().sigmoid(),
        )

    def gated_norm(self, output: Tensor, gate: Tensor) -> Tensor:
        """Unlike the model's other norms, this one's weight is never centred on 0."""
        normed = functional.rms_norm(output.float(), output.shape[-1:], self.norm_weight.float(), self.eps)
        return (normed.flatten(1) * functional.silu(gate.float()).flatten(1)).to(output.dtype)


def _scaled_to(length: float, heads: Tensor) -> Tensor:
    return heads * (length * (heads.square().sum(-1, keepdim=True) + _LEAST_SQUARED_LENGTH).rsqrt())


def _recomputed(function: Callable[..., Result], *inputs: Any) -> Result:
    """Only the inputs are kept for the backward pass, and not the many fp32 tensors between them and the result."""
    result: Result = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return result


class Level(NamedTuple):
    """The segments that have the same number of ancestors. They do not depend on each other, so they run together."""

    lengths: tuple[int, ...]
    parents: Tensor  # each one's place in the level before


class RecurrencePlan(NamedTuple):
    ancestors: Tensor  # [taps - 1, tokens]: each token's parent, grandparent and so on; `tokens` where it has none
    levels: list[Level]
    by_level: Tensor  # the tokens, level after level
    token_places: Tensor  # each token's place in that order
    segment_places: Tensor  # likewise for the segments

    def earlier(self, tokens: Tensor) -> Iterable[Tensor]:
        padded = torch.cat([tokens, torch.zeros_like(tokens[:1])])
        return (padded.index_select(0, ancestors) for ancestors in self.ancestors)


@once_per_forest
def plan_recurrence(forest: Forest, taps: int, device: torch.device) -> RecurrencePlan:
    parents = np.append(np.arange(-1, len(forest) - 1), len(forest))
    members: dict[int, list[int]] = defaultdict(list)
    depths: dict[int | None, int] = {None: -1}
    places: dict[int | None, int] = {None: 0}
    for number, segment in enumerate(forest.segments):
        parent = segment.parent
        parents[segment.tokens.start] = len(forest) if parent is None else forest.segments[parent].tokens[-1]
        depths[number] = depths[parent] + 1
        places[number] = len(members[depths[number]])
        members[depths[number]].append(number)
    generations = [np.arange(len(forest))]
    while len(generations) < taps:
        generations.append(parents[generations[-1]])

    levels = []
    for segments in ([forest.segments[number] for number in numbers] for numbers in members.values()):
        own_parents = on_device(np.array([places[each.parent] for each in segments]), device)
        levels.append(Level(tuple(len(each.tokens) for each in segments), own_parents))
    order = np.concatenate(list(members.values()))
    by_level = np.concatenate(
        [np.arange(forest.segments[n].tokens.start, forest.segments[n].tokens.stop) for n in order]
    )
    indices = (on_device(each, device) for each in (by_level, np.argsort(by_level), np.argsort(order)))
    return RecurrencePlan(on_device(np.stack(generations)[1:], device), levels, *indices)


def _level_by_level(inputs: DeltaInputs, plan: RecurrencePlan) -> tuple[Tensor, Tensor]:
    """Each segment starts from its parent's last state, through which its gradient flows back."""
    (_, heads, value_dim), sizes = inputs.value.shape, [sum(level.lengths) for level in plan.levels]
    by_level = zip(*(each.index_select(0, plan.by_level).split(sizes) for each in inputs), strict=True)
    outputs, states = [], [inputs.decay.new_zeros((1, heads, inputs.key.shape[2], value_dim))]
    for level, own in zip(plan.levels, by_level, strict=True):
        starts = states[-1].index_select(0, level.parents)
        output, ends = passes_for(starts).delta_rule(DeltaInputs(*own), starts, level.lengths)
        outputs.append(output)
        states.append(ends)
    return torch.cat(outputs).index_select(0, plan.token_places), torch.cat(states[1:]).index_select(
        0, plan.segment_places
    )
