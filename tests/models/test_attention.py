import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rlcore.models.attention import attend
from rlcore.models.attention_kernels import Scoring, dense_attention, fused_attention
from rlcore.models.attention_plan import Segment, plan_attention

PROMPT, LONG_PROMPT = range(9), range(60, 330)
SEGMENTS = [
    Segment(PROMPT),
    *(Segment(tokens, PROMPT) for tokens in (range(9, 10), range(10, 10), range(10, 41), range(41, 47))),
    Segment(range(47, 60)),
    Segment(LONG_PROMPT),
    *(Segment(tokens, LONG_PROMPT) for tokens in (range(330, 370), range(370, 405))),
]


@pytest.mark.parametrize("kernel", [dense_attention, fused_attention])
@pytest.mark.parametrize("window", [None, 1, 7, 25, 280])
def test_kernel_equals_attention_under_an_explicit_mask(device_type, kernel, window, monkeypatch):
    monkeypatch.setattr("rlcore.models.attention_kernels.WINDOW_TILE", 17)
    monkeypatch.setattr("rlcore.models.attention_kernels.TILE_SCORES", 50_000)
    torch.manual_seed(0)
    inputs = [torch.randn(405, heads, 16, device=device_type, requires_grad=True) for heads in (6, 2, 2)]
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
    actual = attend(*inputs, plan_attention(SEGMENTS, 2, torch.device(device_type)), kernel, Scoring(0.3, window))

    torch.testing.assert_close(actual, expected)
    pull = torch.randn_like(expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs, pull), torch.autograd.grad(expected, inputs, pull))


def test_a_long_response_does_not_pad_its_short_siblings():
    siblings = [Segment(range(start, start + 10), range(5)) for start in range(5, 105, 10)]
    plan = plan_attention([Segment(range(5)), *siblings, Segment(range(105, 1105), range(5))], 1, torch.device("cpu"))
    assert len(plan.query_rows) == 1105
