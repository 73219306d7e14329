"""The chunked delta rule against its definition, token by token in fp64."""

from itertools import accumulate

import pytest
import torch

from rlcore.kernels import plain_delta_rule
from rlcore.kernels.plain_delta_rule import DeltaInputs, delta_rule, delta_step
from tests.support import oracle


def random_inputs(lengths, rate):
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, sum(lengths), 2, 5), dim=-1)
    gates = -rate * torch.rand(sum(lengths), 6) ** 8, torch.rand(sum(lengths), 6)
    return [query, key, torch.randn(sum(lengths), 6, 7), *gates, torch.randn(len(lengths), 6, 5, 7)]


def token_by_token(inputs, states, lengths):
    outputs, last_states = [], []
    for state, end, length in zip(states, accumulate(lengths), lengths, strict=True):
        for query, key, value, decay, strength in zip(*(each[end - length : end] for each in inputs), strict=True):
            query, key = query.repeat_interleave(3, 0), key.repeat_interleave(3, 0)
            state = state * decay.exp()[:, None, None]
            correction = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            state = state + torch.einsum("hk,hv->hkv", key, correction)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        last_states.append(state)
    return torch.stack(outputs), torch.stack(last_states)


def results(rule, tensors, lengths):
    tensors = [each.clone().requires_grad_() for each in tensors]
    output, states = rule(DeltaInputs(*tensors[:-1]), tensors[-1], lengths)
    return [output, states, *torch.autograd.grad(output.sin().sum() + states.sin().sum(), tensors)]


@pytest.mark.parametrize("rate", [0.1, 3000], ids=["slow decay", "sudden decay"])
@pytest.mark.parametrize("lengths", [(1,), (64, 65), (3, 200, 1, 64, 130)], ids=str)
def test_outputs_states_and_gradients(monkeypatch, lengths, rate):
    monkeypatch.setattr(plain_delta_rule, "DELTA_SLAB", 192)  # some sequences then end within a slab, and some between
    plain_delta_rule._plan.cache_clear()
    tensors = random_inputs(lengths, rate)
    expected = results(token_by_token, [each.double() for each in tensors], lengths)
    for number, (ours, truth) in enumerate(zip(results(delta_rule, tensors, lengths), expected, strict=True)):
        oracle.assert_close(ours.detach(), truth.detach(), f"result {number}")


def test_a_decode_step():
    *inputs, states = random_inputs((1, 1, 1), 1.0)
    expected, expected_states = token_by_token(inputs, states, (1, 1, 1))
    oracle.assert_close(delta_step(DeltaInputs(*inputs), states), expected, "the output")
    oracle.assert_close(states, expected_states, "the states")
