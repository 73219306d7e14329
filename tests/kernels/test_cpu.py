"""The C++ forms against the plain ones, at sizes that no vector or tile divides."""

import pytest
import torch

from rlcore.core.forest import Forest
from rlcore.kernels import cases
from rlcore.kernels.checks import TOLERANCES, Inputs, departures, results_of
from rlcore.kernels.cpu import FUSED, library, products
from rlcore.kernels.passes import PLAIN
from rlcore.kernels.plain import LogitChunk
from tests.support.attention import ours_and_expected
from tests.support.cases import in_accept
from tests.support.forests import at_each_rank, random_paths

CPU = torch.device("cpu")
CASES = [
    cases.Norm(3),
    cases.Norm(941),
    cases.Gate(907, "silu"),
    cases.Gate(21, "gelu_tanh"),
    cases.Rotation(9, 3, 128, has_norms=False),
    cases.Rotation(14, 2, 70, has_norms=True),
    cases.Rotation(6, 2, 70, has_norms=True, unturned=48),
    cases.Attention(9, 3, 64, has_window=False),
    cases.Attention(5, 1, 22, has_window=True),
    cases.Logits(),
    cases.Logits(1210),
    cases.CachedAttention(cases.Attention(9, 3, 64, has_window=False)),
    cases.CachedAttention(cases.Attention(2, 2, 74, has_window=True)),
    cases.Product(),
    cases.Linear(),
    cases.Linear(inputs=1, outputs=7),
    cases.Linear(inputs=70, outputs=1201),
]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def assert_all_cases_match(dtype):
    for case in CASES:
        for result, error, _ in departures(FUSED, case, dtype, CPU):
            assert error <= TOLERANCES[dtype] / 2, f"{case}: {result}"


@each_dtype
def test_each_pass_matches_its_plain_form(dtype, threads):
    threads(2)
    assert_all_cases_match(dtype)


@pytest.mark.parametrize(("lanes", "dtype"), [(4, torch.float32), in_accept(16, torch.bfloat16)])
def test_the_vector_widths_of_other_cpus(lanes, dtype, monkeypatch):
    """Without its instructions, the compiler builds a wide vector from narrow ones."""
    monkeypatch.setattr(library, "INSTRUCTIONS", library.Instructions(lanes))
    assert_all_cases_match(dtype)


def test_a_pass_gives_the_same_bits_every_time(threads):
    threads(3)
    for case in CASES:
        first, second = (list(results_of(FUSED, case, Inputs(*[torch.float32] * 2, CPU, 150))) for _ in range(2))
        assert all(a is b or torch.equal(a, b) for (_, a), (_, b) in zip(first, second, strict=True)), case


def test_the_long_tail_of_a_real_vocabulary_is_not_rounded_away():
    """Most of the other tokens have less than fp32's last bit of the likeliest one's probability."""
    logits = torch.randn(4, 151_936, generator=torch.Generator().manual_seed(0))
    logits[:, 5] = 17.5
    chunk = LogitChunk(logits, first_id=0, usable=logits.shape[1], temperature=1.0)
    sums = FUSED.logit_sums(chunk, torch.zeros(4, dtype=torch.int64), LogitChunk(logits * 0, 0, chunk.usable, 1.0))
    exact = logits.double()
    expected = (exact.softmax(1) * exact).sum(1)
    exact_sums = torch.stack([exact.logsumexp(1), expected, expected])
    torch.testing.assert_close(sums[[0, 1, 3]].double(), exact_sums, atol=1e-5, rtol=0)


def test_a_weights_gradient_is_summed_over_all_chunks():
    for case in (cases.Norm(20), cases.Rotation(4, 2, 8, has_norms=True)):
        both = (results_of(passes, case, Inputs(*[torch.float32] * 2, CPU, 200)) for passes in (FUSED, PLAIN))
        torch.testing.assert_close(*([result for _, result in each] for each in both), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("depth", "longest"), [(1, 1), (1, 40), (2, 300), (3, 3), (5, 40)])
@pytest.mark.parametrize("window", [None, 1, 7, 280])
def test_attention_over_random_forests(depth, longest, window):
    forest = Forest.of(random_paths(depth, depth, longest=longest)).padded(3)
    for own in (forest, *at_each_rank(forest, 3)[1:]):
        torch.testing.assert_close(*ours_and_expected(FUSED.attend, own, window, "cpu"))


@each_dtype
def test_a_tokens_product_does_not_depend_on_the_other_tokens(dtype):
    if library.INSTRUCTIONS.lanes < 8 or products._goes_to_onednn(dtype):
        pytest.skip("PyTorch multiplies on this CPU")
    hidden, weight = torch.randn(91, 99).to(dtype), torch.randn(50, 99).to(dtype)
    together = FUSED.linear(hidden, weight)
    assert all(torch.equal(FUSED.linear(hidden[:tokens], weight), together[:tokens]) for tokens in (0, 1, 9, 17, 65))


@each_dtype
def test_a_product_of_many_tokens(dtype):
    hidden, weight, bias = (torch.randn(shape).to(dtype) for shape in [(1100, 30), (20, 30), 20])
    expected = PLAIN.linear(hidden.float(), weight.float(), bias.float()).to(dtype)
    torch.testing.assert_close(FUSED.linear(hidden, weight, bias), expected)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_are_exact_over_their_whole_range(activation):
    gates = torch.cat([torch.linspace(-120, 120, 9001), torch.tensor([-1e10, 1e10, 1e-30, 0])])
    inputs, pull = torch.stack([gates, torch.ones_like(gates)], 1), torch.ones(len(gates), 1)
    expected = PLAIN.gate(inputs.double(), activation), PLAIN.gate_backward(pull.double(), inputs.double(), activation)
    ours = FUSED.gate(inputs, activation).double(), FUSED.gate_backward(pull, inputs, activation).double()
    torch.testing.assert_close(ours, expected, rtol=5e-7, atol=2e-6)


@each_dtype
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_reaches_the_result(dtype, broken):
    """That is how a run notices that it has diverged."""
    rows, forest = torch.ones(2, 24, dtype=dtype), Forest.of([torch.arange(2).numpy()])
    rows[1, 5] = broken
    results = [
        FUSED.norm(rows, None, torch.ones(24), cases.Norming(1e-6))[1],
        FUSED.gate(rows, "silu"),
        FUSED.logit_sums(LogitChunk(rows, 0, 24, 1.0), torch.tensor([0, 0])).T,
        FUSED.attend(rows[:, None], *[torch.ones_like(rows[:, None])] * 2, forest, cases.Scoring(1.0)),
    ]
    assert all(result[0].isfinite().all() and not result[1].isfinite().all() for result in results)


def test_bf16_is_rounded_as_pytorch_rounds_it():
    hidden, update = torch.randn(2, 100, 333).bfloat16()
    assert torch.equal(FUSED.norm(hidden, update, torch.ones(333), cases.Norming(1e-6))[0], hidden + update)
