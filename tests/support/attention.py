"""Attention over a forest, against PyTorch's in fp64 under a mask that is written out path by path."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from rlcore.kernels.cases import Scoring


def ours_and_expected(attend, forest, window, device="cpu", dtype=torch.float32, sizes=(6, 2, 16)):
    """Each is the output, and the gradients of the queries, keys and values."""
    (heads, kv_heads, head_dim), tokens = sizes, len(forest)
    generator, scale = torch.Generator().manual_seed(0), 1.2 / head_dim**0.5
    *inputs, pull = (
        torch.randn(tokens, count, head_dim, generator=generator).to(device, dtype).requires_grad_()
        for count in (heads, kv_heads, kv_heads, heads)
    )
    visible = np.zeros((tokens, tokens), bool)
    for segment in range(len(forest.segments)):
        path = forest.path_to(segment)
        for end, token in enumerate(path, 1):
            visible[token, path[max(0, end - (window or end)) : end]] = True
    own, pull = forest.queries, pull[forest.queries]
    heads_first = (each.transpose(0, 1).double() for each in inputs)
    mask = torch.from_numpy(visible).to(device)
    expected = scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1).to(dtype)
    outputs = attend(inputs[0][own], *inputs[1:], forest, Scoring(scale, window)), expected[own]
    return [[each.detach(), *torch.autograd.grad(each, inputs, pull)] for each in outputs]
