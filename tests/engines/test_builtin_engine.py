from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlcore.core.engine import Request, Sampling, Stream
from rlcore.core.errors import RunError
from rlcore.core.forest import Forest
from rlcore.engines.builtin.decoder import Decoder, decoder_cases
from rlcore.engines.builtin.engine import BuiltinEngine
from rlcore.engines.builtin.sampling import sample_tokens
from rlcore.engines.generation import generate
from rlcore.kernels import passes
from rlcore.kernels.fusing import fuse_passes
from rlcore.layers.decoding import Decode, Prefill
from rlcore.weights.streams import checked_for_completeness
from tests.support import families, oracle, tiny
from tests.support.engines import UNTIL_A_DIGIT, finish, ids_of, requests, stream, text_of
from tests.support.forests import random_paths
from tests.support.workers import pretrained


@pytest.fixture(params=["plain", "fused"])
def engine_for(request, tiny_model, device_type, monkeypatch):
    device = torch.device(device_type)
    monkeypatch.setitem(passes.IN_USE, device_type, passes.PLAIN)

    def build(folder=tiny_model, max_batch_size=64, cache_tokens=10**6, vocab=101, dtype=torch.float32):
        model = pretrained(folder).architecture
        if request.param == "fused":
            assert not fuse_passes(decoder_cases(model, device), dtype, device).obstacle
        decoder = Decoder(model, vocab, dtype, device)
        engine = BuiltinEngine(decoder, text_of, max_batch_size, cache_tokens * model.kv_bytes(4))
        engine.load_weights(stream(folder), version=0)
        return engine

    return build


@pytest.fixture
def computed():
    """The number of tokens in each forward pass of the given kind so far."""
    with patch.object(Decoder, "hidden_states", autospec=True, side_effect=Decoder.hidden_states) as forward:
        yield lambda kind: [len(call.args[1]) for call in forward.call_args_list if isinstance(call.args[2], kind)]


def requests_for(prompts, new_tokens=4):
    return [Request(number, ids, Sampling(new_tokens, 1.0), Stream(0, number, 0)) for number, ids in enumerate(prompts)]


def assert_match_transformers(folder, batch, trajectories):
    model = oracle.load(folder)
    for request, trajectory in zip(batch, trajectories, strict=True):
        expected, _ = oracle.token_logprobs(model, request.prompt_ids, trajectory.ids, request.sampling.temperature)
        oracle.assert_close(trajectory.logprobs, expected.detach(), f"request {request.id}")


@pytest.mark.parametrize("family", families.NAMES)
def test_each_family_matches_transformers(engine_for, family_model, family):
    """The last prompts go on from a cached one, end within it, and leave it."""
    prompts = [request.prompt_ids for request in requests(siblings=2)]
    batch = requests_for([*prompts, np.tile(prompts[-1], 2)[:80], prompts[-1][:50], np.delete(prompts[-1], 40)], 12)
    assert_match_transformers(family_model(family), batch, generate(engine_for(family_model(family), 5), batch))


@pytest.mark.parametrize("pass_tokens", [2048, 30])
def test_what_prompts_share_is_prefilled_once(engine_for, tiny_model, computed, monkeypatch, pass_tokens):
    monkeypatch.setattr("rlcore.engines.builtin.prompts.PREFILL_TOKENS", pass_tokens)
    prompts = [path % 101 for path in random_paths(4, 4, longest=12)]
    batch = requests_for(prompts[::2] + prompts[1::2])
    assert_match_transformers(tiny_model, batch, generate(engine_for(max_batch_size=256), batch))
    assert sum(computed(Prefill)) == len(Forest.of(prompts)) < sum(map(len, prompts)) / 2
    assert (len(computed(Prefill)) > 1) == (pass_tokens == 30)


def test_a_later_prompt_reuses_the_prefix_of_one_that_is_running(engine_for, tiny_model, computed):
    first = np.arange(40, dtype=np.int32)
    batch, engine = requests_for([first, np.append(first[:25], first[:7]), first[:30]]), engine_for()
    for request in batch:
        engine.submit([request])
        assert engine.step() == []
    assert_match_transformers(tiny_model, batch, finish(engine, 3))
    assert computed(Prefill) == [40, 7, 1]


def test_replies_are_one_row_until_they_differ(engine_for, tiny_model, computed):
    batch = requests(Sampling(6, 0.3), lengths=(5, 33), siblings=12)
    trajectories = generate(engine_for(), batch)
    assert_match_transformers(tiny_model, batch, trajectories)
    replies = [(len(request.prompt_ids), *own) for request, own in zip(batch, ids_of(trajectories), strict=True)]
    rows = [len({reply[: 1 + tokens] for reply in replies}) for tokens in range(1, 6)]
    assert computed(Decode) == rows and rows[0] < rows[1] < len(batch)
    assert ids_of(generate(engine_for(max_batch_size=1), batch)) == ids_of(trajectories)


def test_bf16_stays_near_fp32(engine_for, tiny_model):
    model, batch = oracle.load(tiny_model), requests(Sampling(9, 1.0), siblings=2)
    for request, trajectory in zip(batch, generate(engine_for(dtype=torch.bfloat16), batch), strict=True):
        expected, _ = oracle.token_logprobs(model, request.prompt_ids, trajectory.ids)
        assert np.abs(trajectory.logprobs - expected.detach().cpu().numpy()).mean() < 0.1


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.4])
def test_logprobs_are_those_of_transformers(engine_for, tiny_model, temperature):
    model, batch = oracle.load(tiny_model), requests(Sampling(36, temperature, UNTIL_A_DIGIT.stop_ids))
    trajectories = generate(engine_for(max_batch_size=7, vocab=90), batch)
    assert {trajectory.finish_reason for trajectory in trajectories} == {"stop", "length"}
    for request, trajectory in zip(batch, trajectories, strict=True):
        expected, _ = oracle.token_logprobs(model, request.prompt_ids, trajectory.ids, temperature, vocab=90)
        oracle.assert_close(trajectory.logprobs, expected.detach(), f"request {request.id}")
        stops = [token in UNTIL_A_DIGIT.stop_ids for token in trajectory.ids]
        assert stops == [False] * (len(stops) - 1) + [trajectory.finish_reason == "stop"]


def test_greedy_is_that_of_transformers(engine_for, tiny_model):
    (request,) = requests(Sampling(20, 0.0), lengths=[9], siblings=1)
    (trajectory,) = generate(engine_for(), [request])
    logits = oracle.load(tiny_model)(torch.tensor([[*request.prompt_ids, *trajectory.ids]], dtype=torch.int64)).logits
    assert trajectory.ids.tolist() == logits[0, 8:-1].argmax(-1).tolist()


def test_tokens_follow_the_distribution():
    logits, draws = torch.linspace(-2, 1, 11), 40_000
    generator = np.random.default_rng(0)
    tokens = [
        each.id for each in sample_tokens(logits.expand(draws, -1), [Sampling(1, 0.7)] * draws, [generator] * draws)
    ]
    expected = (logits / 0.7).softmax(0).numpy() * draws
    assert ((np.bincount(tokens, minlength=11) - expected) ** 2 / expected).sum() < 29.6  # chi-squared at 0.999


def test_a_bounded_cache_changes_no_sample_and_each_prompt_is_prefilled_once(engine_for, computed):
    engine, done, sizes = engine_for(cache_tokens=400), {}, []
    engine.submit(requests())
    while len(done) < 16:
        done |= {completion.request_id: completion.trajectory for completion in engine.step()}
        sizes.append(engine._batch.cache.prompts.shape.tokens + engine._batch.cache.responses.shape.tokens)
    assert 200 < max(sizes) <= 400 and sizes[-1] == 0
    assert sum(computed(Prefill)) == 5 + 33 + 1 + 70
    assert ids_of(done[key] for key in range(16)) == ids_of(generate(engine_for(), requests()))


def test_a_stop_string_that_spans_tokens(engine_for):
    (free,) = generate(engine_for(), requests(Sampling(30, 1.0), [5], 1))
    stop = text_of(free.ids[10:13])
    (stopped,) = generate(engine_for(), requests(Sampling(30, 1.0, stop_strings=("never", stop)), [5], 1))
    assert (stopped.ids.tolist(), stopped.finish_reason) == (free.ids[:13].tolist(), "stop")


def test_abort(engine_for):
    batch = requests(Sampling(9, 1.0), [5], 4)
    expected, engine = ids_of(generate(engine_for(), batch)), engine_for(max_batch_size=3)
    engine.submit(batch)
    assert engine.step() == engine.step() == []
    engine.abort([0, 3])  # one runs, and one waits
    assert ids_of(finish(engine, 2)) == expected[1:3] and not engine.has_work


def test_nothing_of_the_old_weights_survives_an_update(engine_for, tmp_path):
    newer, engine, batch = tiny.save_model(tmp_path, seed=1), engine_for(), requests(Sampling(9, 1.0))
    engine.submit(batch)
    assert engine.step() == engine.step() == []
    engine.load_weights(stream(newer), version=1)
    model = oracle.load(newer)
    for request, trajectory in zip(batch, finish(engine, 16), strict=True):
        assert trajectory.versions.tolist() == [0, 0] + [1] * 7
        expected, _ = oracle.token_logprobs(model, request.prompt_ids, trajectory.ids)
        oracle.assert_close(trajectory.logprobs[2:], expected[2:].detach(), f"request {request.id}")
    assert ids_of(generate(engine, batch)) == ids_of(generate(engine_for(newer), batch))


def test_an_engine_does_not_serve_after_an_incomplete_sync(engine_for, tiny_model):
    engine = engine_for()
    with pytest.raises(RunError, match=r"model\.norm\.weight"):
        engine.load_weights(checked_for_completeness(stream(tiny_model)[:-1], engine.needs), version=1)
    with pytest.raises(RunError, match="before a complete weight sync"):
        generate(engine, requests())


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.6), (12, 0.8), (2000, 1.0)])
def test_top_k_and_top_p_draw_from_what_transformers_keeps(top_k, top_p):
    logits, draws = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 20_000
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 23)(None, logits / 0.7))[0].softmax(0)
    samplings = [Sampling(1, 0.7, top_k=top_k, top_p=top_p, records_support=True)] * draws + [Sampling(1, 0.0)]
    drawn = sample_tokens(logits.expand(draws + 1, -1), samplings, [np.random.default_rng(0)] * (draws + 1))
    tokens, (first, logprob, support) = [each.id for each in drawn], drawn[0]
    assert sorted(support) == kept.nonzero()[:, 0].tolist() and logprob == pytest.approx(
        kept[first].log().item(), abs=1e-6
    )
    shares = torch.bincount(torch.tensor(tokens[:-1]), minlength=23) / draws
    assert torch.equal(shares > 0, kept > 0) and (shares - kept).abs().max() < 0.01 and tokens[-1] == logits.argmax()
