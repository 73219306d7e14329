from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from rlcore.layers.kind import Segment
from rlcore.layers.softmax_attention.flash import attend_varlen, flash, has_flash_kernel, plan_varlen
from rlcore.layers.softmax_attention.kernels import Scoring, attend, dense_attention, fused_attention, plan_attention

PROMPT, LONG_PROMPT = range(9), range(60, 330)
SEGMENTS = [
    Segment(PROMPT),
    *(Segment(tokens, PROMPT) for tokens in (range(9, 10), range(10, 10), range(10, 41), range(41, 47))),
    Segment(range(47, 60)),
    Segment(LONG_PROMPT),
    *(Segment(tokens, LONG_PROMPT) for tokens in (range(330, 370), range(370, 405))),
]


def under_an_explicit_mask(device_type, window, dtype=torch.float32):
    torch.manual_seed(0)
    inputs = [torch.randn(405, heads, 16, device=device_type, dtype=dtype, requires_grad=True) for heads in (6, 2, 2)]
    visible = torch.zeros(405, 405, dtype=torch.bool)
    for tokens, prefix in SEGMENTS:
        for token in tokens:
            visible[token, [*prefix, *range(tokens.start, token + 1)][-(window or 405) :]] = True
    heads_first = (tensor.transpose(0, 1).double() for tensor in inputs)
    expected = (
        scaled_dot_product_attention(*heads_first, visible.to(device_type), scale=0.3, enable_gqa=True)
        .transpose(0, 1)
        .float()
    )
    return inputs, expected


@pytest.mark.parametrize("kernel", [dense_attention, fused_attention])
@pytest.mark.parametrize("window", [None, 1, 7, 25, 280])
def test_kernel_equals_attention_under_an_explicit_mask(device_type, kernel, window, monkeypatch):
    monkeypatch.setattr("rlcore.layers.softmax_attention.kernels.WINDOW_TILE", 17)
    monkeypatch.setattr("rlcore.layers.softmax_attention.kernels.TILE_SCORES", 50_000)
    inputs, expected = under_an_explicit_mask(device_type, window)
    actual = attend(*inputs, plan_attention(SEGMENTS, 2, torch.device(device_type)), kernel, Scoring(0.3, window))

    torch.testing.assert_close(actual, expected)
    pull = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs, pull), torch.autograd.grad(expected, inputs, pull))


def efficient_as_documented(query, key, value, *, custom_mask_type, compute_log_sumexp, scale, dropout_p, **unused):
    """CPUs lack this kernel too. It takes tokens before heads, and its mask 2 puts the last query at the last key."""
    assert (custom_mask_type, compute_log_sumexp, dropout_p) == (2, True, 0) and set(unused.values()) == {None}
    visible = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(key.shape[1] - query.shape[1])
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    return [scaled_dot_product_attention(*heads_first, visible, scale=scale).transpose(1, 2)]


def test_the_efficient_kernel_under_a_dispatch_mode(device_type, monkeypatch):
    if device_type == "cpu":
        monkeypatch.setattr("rlcore.layers.softmax_attention.kernels.has_efficient_kernel", lambda _: True)
        monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", efficient_as_documented)
    inputs, expected = under_an_explicit_mask(device_type, None)
    with FlopCounterMode(display=False):
        actual = attend(*inputs, plan_attention(SEGMENTS, 2, torch.device(device_type)), fused_attention, Scoring(0.3))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("capability", "widths"),
    [((7, 5), []), ((8, 0), [128, 224, 256]), ((8, 9), [128, 256]), ((9, 0), [128, 224, 256]), ((12, 0), [128, 256])],
)
def test_the_heads_that_flash_takes(capability, widths, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    tried = (100, 128, 224, 256, 264)
    assert [width for width in tried if has_flash_kernel(torch.device("cuda"), torch.bfloat16, width)] == widths


def flash_as_documented(query, key, value, query_ends, key_ends, most_queries, most_keys, *flags, scale, **window):
    """CPUs lack the kernel. In each sequence, the last query sits at the last key."""
    assert flags == (0.0, True, False) and (most_queries, most_keys) == (query_ends.diff().max(), key_ends.diff().max())
    parts = [query.split(query_ends.diff().tolist()), *(each.split(key_ends.diff().tolist()) for each in (key, value))]
    outputs = []
    for own in zip(*parts, strict=True):
        distance = torch.arange(len(own[1]))[-len(own[0]) :, None] - torch.arange(len(own[1]))
        visible = (distance >= 0) & (distance <= window.get("window_size_left", 999))
        heads_first = (each.transpose(0, 1) for each in own)
        outputs.append(scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True))
    return [torch.cat(outputs, dim=1).transpose(0, 1)]


@pytest.mark.parametrize("window", [None, 1, 7, 280])
def test_a_whole_pack_in_one_call(device_type, window, monkeypatch):
    """On a GPU it is the real kernel, which has only bf16. On CPUs it checks the plan."""
    if device_type == "cpu":
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_as_documented)
    inputs, expected = under_an_explicit_mask(
        device_type, window, torch.float32 if device_type == "cpu" else torch.bfloat16
    )
    actual = attend_varlen(*inputs, plan_varlen(SEGMENTS, torch.device(device_type)), Scoring(0.3, window)).float()
    pull, tolerance = torch.randn_like(expected), {} if device_type == "cpu" else {"atol": 0.1, "rtol": 0.03}
    results = [[each, *torch.autograd.grad(each, inputs, pull)] for each in (actual, expected)]
    torch.testing.assert_close(*results, **tolerance)


def test_the_real_kernel_takes_those_arguments():
    inputs = [torch.empty(405, heads, 16, device="meta", dtype=torch.bfloat16) for heads in (6, 2, 2)]
    plan = plan_varlen(SEGMENTS, torch.device("cpu"))
    plan = replace(plan, query_ends=plan.query_ends.to("meta"), key_ends=plan.key_ends.to("meta"))
    assert flash(*inputs, plan, Scoring(0.3, 7)).shape == inputs[0].shape


def test_a_long_response_does_not_pad_its_short_siblings():
    siblings = [Segment(range(start, start + 10), range(5)) for start in range(5, 105, 10)]
    plan = plan_attention([Segment(range(5)), *siblings, Segment(range(105, 1105), range(5))], 1, torch.device("cpu"))
    assert len(plan.query_rows) == 1105
