from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rlcore.core import tiles
from rlcore.core.support import Candidates
from rlcore.kernels.logit_scaling import LogitScaling
from rlcore.models import logprobs
from tests.support.pool import own_device


def _compare(kept, scale=1.0, cap=None, top_k=0):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 24).to(own_device()).requires_grad_() for rows in (37, 1400))
    targets, pulls = torch.randint(1301, (37,)).to(own_device()), torch.randn(3, 37).to(own_device())
    bias = torch.randn(1400).to(own_device()).requires_grad_()
    logits = (hidden @ weight.T + bias)[:, :1301] * scale
    everything = ((cap * (logits / cap).tanh() if cap else logits) / 0.7).log_softmax(-1)
    expected = everything.gather(1, targets[:, None])[:, 0], -(everything.exp() * everything).sum(-1)
    candidates = None
    if top_k:  # spread over the chunks and the ranks
        members = (targets[:, None] + torch.arange(top_k, device=targets.device) * 190) % 1301
        candidates = Candidates(np.repeat(np.arange(37), top_k), members.flatten().cpu().numpy())
        expected = everything.gather(1, members).log_softmax(1)[:, 0], expected[1], expected[0]
    pulls = pulls[: len(expected)]
    expected_gradients = torch.autograd.grad(expected, (hidden, bias, weight), tuple(pulls))

    rank, size = dist.get_rank(), dist.get_world_size()
    shard = logprobs.VocabShard(rank * 1400 // size, 1301, 0.7, dist.group.WORLD, scaling=LogitScaling(scale, cap))
    with patch.dict(tiles.CHUNK_LOGITS, cpu=1, cuda=1), patch.dict(tiles.KEPT_LOGITS, cpu=kept, cuda=kept):
        own, weight_gradient = weight.chunk(size)[rank], torch.zeros_like(weight)
        own.main_grad = weight_gradient.chunk(size)[rank]
        actual = logprobs.logprobs_and_entropy(
            hidden, own, targets, shard, bias=bias.chunk(size)[rank], candidates=candidates
        )
        gradients = [*torch.autograd.grad(actual, (hidden, bias, own), tuple(pulls))[:2], weight_gradient]
    for gradient in gradients:
        dist.all_reduce(gradient)
    pairs = zip([*actual, *gradients], [*expected, *expected_gradients], strict=True)
    return max(((ours - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in pairs)


@pytest.mark.parametrize("kept", [0, 37 * 600, 10**6])
@pytest.mark.parametrize("size", [1, 2])
def test_chunks_that_are_computed_again_or_kept(ranks, size, kept):
    assert max(ranks(size).run(_compare, kept)) < 1e-5


@pytest.mark.parametrize(("scale", "cap"), [(0.3, None), (1.0, 4.0), (0.5, 2.0)])
def test_a_head_that_scales_or_caps_its_logits(ranks, scale, cap):
    assert max(ranks(1).run(_compare, 37 * 600, scale, cap)) < 1e-5


@pytest.mark.parametrize(("size", "cap"), [(1, 4.0), (2, None)])
def test_log_probs_among_candidates(ranks, size, cap):
    assert max(ranks(size).run(_compare, 37 * 600, 1.0, cap, 6)) < 1e-5
