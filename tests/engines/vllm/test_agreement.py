"""What the real vLLM records for the trainer: each token's support, and its experts."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from rlcore.compat import vllm_outputs
from rlcore.config.load import load_recipe
from rlcore.core.engine import Sampling
from rlcore.core.errors import RunError
from rlcore.engines.generation import generate
from rlcore.engines.vllm.engine import VllmEngine
from rlcore.run.train import train
from tests.support import oracle
from tests.support.engines import async_scheduling, finish, requests, stream, text_of
from tests.support.pool import own_device
from tests.support.routes import assert_routes_outlast_stops_and_syncs
from tests.support.runs import (
    ASYNCHRONOUS,
    as_under_torchrun,
    assert_each_prompt_once,
    assert_in_sync,
    read_jsonl,
    rlcore,
)
from tests.support.tool_task import two_turns
from tests.support.workers import setup_for

pytestmark = pytest.mark.vllm
SIZES = {"head_dim": 32, "hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 96}
NARROW = Sampling(20, 0.7, top_k=20, top_p=0.9, records_support=True)


def _record_supports(setup):
    folder, model = setup.source.folder, oracle.load(setup.source.folder)
    engine = VllmEngine(setup.recipe, setup.source, 256, own_device(), text_of)
    engine.load_weights(iter(stream(folder)), 0)

    engine.submit(batch := requests(replace(NARROW, stop_strings=("e",)), [5, 40]))
    early = {each.request_id: each.trajectory for _ in range(8) for each in engine.step()}
    engine.load_weights(iter(stream(folder)), 1)
    late = iter(finish(engine, len(batch) - len(early)))
    trajectories = [early.get(request.id) or next(late) for request in batch]
    assert {each.finish_reason for each in trajectories} == {"stop", "length"} and len(early) < len(batch)
    for request, drawn in zip(batch, trajectories, strict=True):
        within, _, full = oracle.logprobs_within_support(model, request.prompt_ids, drawn, 0.7, vocab=101)
        oracle.assert_close(drawn.logprobs, within.detach().numpy(), f"request {request.id}")
        assert 1 <= drawn.support.sizes.min() <= drawn.support.sizes.max() <= 20 and (within > full).all()

    # Evaluation records nothing. It may be greedy, or have no top-k.
    (request,) = requests(Sampling(9, 0.0), [5], 1)
    (greedy,) = generate(engine, [request])
    logits = model(torch.tensor([[*request.prompt_ids, *greedy.ids]])).logits[0, 4:-1, :101]
    assert greedy.ids.tolist() == logits.argmax(-1).tolist() and greedy.support is None
    with patch.object(vllm_outputs, "MAX_SUPPORT", 10):
        (free,) = generate(engine, requests(Sampling(9, 1.0), [5], 1))
        oracle.assert_close(
            free.logprobs, oracle.token_logprobs(model, request.prompt_ids, free.ids, vocab=101)[0].detach(), "free"
        )
        with pytest.raises(RunError, match="tie for"):
            generate(engine, requests(replace(NARROW, top_p=1.0), [5], 1))
    engine.close()


def test_supports_outlast_stop_strings_and_syncs(vllm_ranks, model):
    vllm_ranks(1, _record_supports, setup_for(model, "rollout.kv_cache_gib=0.05 rollout.top_k=20", vocab=101))


def _record_routes(setup, newer):
    """With a step in flight at the sync, as on GPUs."""
    with async_scheduling():
        engine = VllmEngine(setup.recipe, setup.source, 256, own_device(), text_of)
    assert_routes_outlast_stops_and_syncs(engine, setup.source.folder, newer)
    engine.close()


def test_routes_outlast_stop_strings_and_syncs(vllm_ranks, family_model):
    older, newer = (family_model("glm4_moe", **SIZES, seed=seed) for seed in range(2))
    settings = "rollout.kv_cache_gib=0.05 rollout.replay_routing=true rollout.vllm.max_num_batched_tokens=64"
    vllm_ranks(1, _record_routes, setup_for(older, f"{settings} rollout.max_batch_size=16"), newer)


def test_a_run_with_top_p_and_replay_agrees_with_the_trainer(vllm_ranks, recipe, family_model, tmp_path):
    model = family_model("qwen3_moe", **SIZES)
    overrides = f"model.path={model} rollout.replay_routing=true rollout.tp=2 rollout.ep=2 parallel.ep=2"
    overrides += f" rollout.top_k=20 rollout.top_p=0.9 eval.preset=liberal run.dir={tmp_path}"
    vllm_ranks(2, as_under_torchrun, train, load_recipe(str(recipe), overrides.split()), "tiny")
    assert_in_sync(tmp_path, model)
    last = read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert 1 < last["rollout/support_size"] < 20 and last["actor/replayed_ratio"] == 1


@pytest.mark.accept
@pytest.mark.timeout(600)
def test_so_does_an_asynchronous_one_of_two_turns(needs, on_gpus, recipe, family_model, tmp_path):
    needs(2)
    settings = f"{two_turns(tmp_path, family_model('qwen3_moe', **SIZES))} {ASYNCHRONOUS} rollout.replay_routing=true"
    settings += " rollout.top_k=20 rollout.top_p=0.9 optim.lr=1e-3 train.steps=12 eval.every=5 parallel.dp=1"
    rlcore("train", recipe, *settings.split(), "rollout.replicas=1", f"run.dir={tmp_path / 'run'}", gpus=on_gpus)
    rows = assert_each_prompt_once(tmp_path / "run", steps=12)
    errors = [row["actor/logprob_error"] for row in rows if "actor/logprob_error" in row]
    assert len(errors) > 1 and max(errors) < 1.001 and {row["actor/replayed_ratio"] for row in rows} == {1}
