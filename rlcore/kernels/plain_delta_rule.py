"""The gated delta rule in plain PyTorch.

Each value head has a state S [key_dim, value_dim]. A token first lets it decay, then moves what S recalls for the
token's key towards the token's value, and last reads S with its query:

    S = exp(decay) * S
    S = S + strength * outer(key, value - key @ S)
    output = query @ S

Token by token, that would be slow. Within a chunk of tokens, all corrections follow from one triangular system, so only
the states between chunks are computed in turn.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.core.bins import runs_within
from rlcore.core.devices import on_device
from rlcore.core.tiles import DELTA_CHUNK, DELTA_SLAB


class DeltaInputs(NamedTuple):
    """Several value heads may share a head of the queries and keys."""

    query: Tensor  # [tokens, key_heads, key_dim], already scaled
    key: Tensor  # likewise, of length 1
    value: Tensor  # [tokens, value_heads, value_dim]
    decay: Tensor  # [tokens, value_heads] in fp32, at most 0
    strength: Tensor  # likewise, from 0 to 1


def delta_rule(inputs: DeltaInputs, states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The outputs [tokens, value_heads, value_dim] of sequences that follow each other, and each one's last state.

    `states` is [sequences, value_heads, key_dim, value_dim] in fp32, and holds those before the first tokens.
    """
    plan = _plan(lengths, states.device)
    sizes = [plan.chunk * sum(counts) for counts in plan.slabs]
    # A token of zeros leaves the state as it is, so it pads the chunks.
    slabs = [torch.cat([each, torch.zeros_like(each[:1])]).index_select(0, plan.tokens).split(sizes) for each in inputs]
    states, outputs, ended = states.index_select(0, plan.longest_first), [], list[Tensor]()
    for counts, *own in zip(plan.slabs, *slabs, strict=True):
        states, rest = states.split([counts[0], len(states) - counts[0]])
        ended.insert(0, rest)
        # Kept for the backward pass, a slab's fp32 intermediates would be twenty times its inputs.
        output, states = checkpoint(_slab, counts, states, *own, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, plan.places), torch.cat([states, *ended]).index_select(0, plan.ranks)


def delta_step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """For one token of each sequence. It updates `states` in place, and has no backward pass."""
    group = inputs.value.shape[1] // inputs.key.shape[1]
    query, key = (each.float().repeat_interleave(group, 1).unsqueeze(2) for each in inputs[:2])
    states.mul_(inputs.decay.exp()[..., None, None])
    correction = (inputs.value.unsqueeze(2) - key @ states).mul_(inputs.strength[..., None, None])
    return (query @ states.addcmul_(key.mT, correction)).squeeze(2).to(inputs.value.dtype)


class _Plan(NamedTuple):
    """The chunks go step by step: the first of every sequence, then the second of each that has one, and so on."""

    chunk: int  # tokens
    slabs: list[list[int]]  # runs of steps that are computed together; for each step, how many sequences it has
    tokens: Tensor  # for each place in the chunks, its token; one past the last for padding
    places: Tensor  # the opposite
    longest_first: Tensor  # the order of the sequences in a step
    ranks: Tensor  # the opposite


@functools.lru_cache(maxsize=64)  # all layers of a pack ask for the same
@torch.inference_mode(False)  # a colocated engine and trainer share the cache
def _plan(lengths: Sequence[int], device: torch.device) -> _Plan:
    chunk, order = min(DELTA_CHUNK, max(lengths)), np.argsort(np.negative(lengths), kind="stable")
    starts, ends = np.array(list(pairwise(accumulate(lengths, initial=0))))[order].T
    firsts = starts + np.arange(0, max(lengths), chunk)[:, None]  # [steps, sequences]
    exists, padding = firsts < ends, sum(lengths)
    tokens = firsts[..., None] + np.arange(chunk)
    tokens = np.where(tokens < ends[:, None], tokens, padding)[exists].ravel()
    indices = tokens, np.argsort(tokens, kind="stable")[:padding], order, np.argsort(order)
    slabs = runs_within(DELTA_SLAB // chunk, exists.sum(1).tolist(), lambda count: count)
    return _Plan(chunk, slabs, *(on_device(each, device) for each in indices))


def _slab(counts: list[int], states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """All tensors become [chunks, value_heads, tokens of a chunk, ...]."""
    query, key, value, decay, strength = (each.float().unflatten(0, (sum(counts), -1)).movedim(2, 1) for each in inputs)
    group, chunk = value.shape[1] // key.shape[1], key.shape[2]
    overlaps, scores = ((each @ key.mT).repeat_interleave(group, 1) for each in (key, query))
    query, key, strength = query.repeat_interleave(group, 1), key.repeat_interleave(group, 1), strength.unsqueeze(-1)

    # between[i, j] is what remains at token i of that which token j wrote. Each is a sum of its own decays: the
    # difference of two running sums would lose the small ones after a large one.
    is_later = torch.ones((chunk, chunk), dtype=torch.bool, device=key.device).tril()
    between = (decay.unsqueeze(-1) * is_later.tril(-1)).cumsum(-2).exp() * is_later
    since_start = decay.cumsum(-1).exp().unsqueeze(-1)
    # A token's correction is `written - recalled @ S`, where S is the state before its chunk.
    sides = strength * torch.cat([value, since_start * key], -1)
    solved = torch.linalg.solve_triangular(strength * overlaps * between, sides, upper=False, unitriangular=True)
    written, recalled = solved.split([value.shape[-1], key.shape[-1]], -1)

    by_step = written, recalled, since_start * query, (between[..., -1, :, None] * key).mT, since_start[..., -1:, :]
    corrections, from_states, ended = [], [], list[Tensor]()
    for own_written, own_recalled, own_query, own_key, kept in zip(*(x.split(counts) for x in by_step), strict=True):
        if len(kept) < len(states):
            states, rest = states.split([len(kept), len(states) - len(kept)])
            ended.insert(0, rest)
        corrections.append(own_written - own_recalled @ states)
        from_states.append(own_query @ states)
        states = torch.addcmul(own_key @ corrections[-1], kept, states)
    output = torch.cat(from_states) + (scores * between) @ torch.cat(corrections)
    return output.movedim(1, 2).flatten(0, 1).to(inputs[2].dtype), torch.cat([states, *ended])
