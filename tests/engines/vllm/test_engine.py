"""The engine protocol on the real vLLM, against transformers."""

from dataclasses import fields

import pytest
import torch

from rlcore.core.engine import Sampling
from rlcore.engines.generation import generate
from rlcore.engines.vllm import engine as vllm_engine
from rlcore.engines.vllm.arguments import engine_arguments
from rlcore.engines.vllm.settings import ARGUMENT_NAMES
from tests.support import oracle, tiny
from tests.support.engines import async_scheduling, finish, ids_of, requests, stream, text_of
from tests.support.pool import own_device
from tests.support.workers import setup_for

pytestmark = pytest.mark.vllm


def assert_logprobs(folder, batch, trajectories, version):
    model = oracle.load(folder)
    for request, trajectory in zip(batch, trajectories, strict=True):
        temperature, own = request.sampling.temperature or 1.0, trajectory.versions == version
        expected, _ = oracle.token_logprobs(model, request.prompt_ids, trajectory.ids, temperature, vocab=101)
        oracle.assert_close(trajectory.logprobs[own], expected.detach().numpy()[own], f"request {request.id}")


def _exercise(setup, newer):
    folder = setup.source.folder
    engine = vllm_engine.VllmEngine(setup.recipe, setup.source, 256, own_device(), text_of)
    assert engine._vllm.vllm_config.scheduler_config.max_num_batched_tokens == 300
    engine.load_weights(iter(stream(folder)), 0)

    for temperature in (0.0, 0.6, 1.4):
        batch = requests(Sampling(30, temperature, frozenset(range(7, 12))))
        trajectories = generate(engine, batch)
        assert_logprobs(folder, batch, trajectories, 0)
        assert all((each.ids[-1] in range(7, 12)) == (each.finish_reason == "stop") for each in trajectories)
    assert {each.finish_reason for each in trajectories} == {"stop", "length"}
    assert ids_of(generate(engine, batch)) == ids_of(trajectories)

    greedy = ids_of(generate(engine, requests(Sampling(9, 0.0))))
    for narrow in ({"top_k": 1}, {"top_p": 1e-3}):
        assert ids_of(generate(engine, requests(Sampling(9, 1.0, **narrow)))) == greedy

    (free,) = generate(engine, requests(Sampling(30, 1.0), [5], 1))
    (stopped,) = generate(engine, requests(Sampling(30, 1.0, stop_strings=(text_of(free.ids[10:13]),)), [5], 1))
    assert (stopped.ids.tolist(), stopped.finish_reason) == (free.ids[:13].tolist(), "stop")

    batch = requests(Sampling(60, 1.0))
    engine.submit(batch)
    assert not any(engine.step() for _ in range(32))
    engine.abort([15])
    engine.sleep()
    engine.load_weights(iter(stream(newer)), 1)
    resumed = finish(engine, 15)
    assert not engine.has_work
    assert all(len(each.ids) == 60 and set(each.versions) == {0, 1} for each in resumed)
    assert_logprobs(folder, batch[:-1], resumed, 0)
    assert_logprobs(newer, batch[:-1], resumed, 1)

    engine.load_weights(iter(stream(folder)), 2)  # without a sleep, as a separate engine does it
    assert_logprobs(folder, batch, generate(engine, batch), 2)
    engine.close()


def _exercise_with_async_scheduling(setup, newer):
    with async_scheduling():
        _exercise(setup, newer)


def test_sampling_stopping_aborting_and_updating(vllm_ranks, on_gpus, tmp_path):
    sizes = {"head_dim": 32, "intermediate_size": 96, "vocab_size": 131, "tie_word_embeddings": False}
    older, newer = (tiny.save_model(tmp_path / str(seed), seed, **sizes) for seed in range(2))
    setup = setup_for(older, "rollout.kv_cache_gib=0.05 rollout.vllm.max_num_batched_tokens=300", vocab=101)
    vllm_ranks(1, _exercise, setup, newer)
    if not on_gpus:
        vllm_ranks(1, _exercise_with_async_scheduling, setup, newer)


def _tokens_per_step(setup):
    engine = vllm_engine.VllmEngine(setup.recipe, setup.source, 256, own_device(), text_of)
    tokens = engine._vllm.vllm_config.scheduler_config.max_num_batched_tokens
    engine.close()
    return tokens


def test_a_step_is_as_large_as_with_vllms_own_llm_class(vllm_ranks, model):
    """That has 4,096 tokens on a CPU, and more on every GPU."""
    assert vllm_ranks(1, _tokens_per_step, setup_for(model, "rollout.kv_cache_gib=0.05"))[0] >= 4096


def _what_vllm_makes_of_the_cuda_arguments(setup):
    """The arguments' names, and the key of its cache of compiled graphs on GPUs 0, 1 and 0 again."""
    with vllm_engine.starting_vllm(own_device()):
        from vllm import EngineArgs
        from vllm.compilation.caching import compute_env_and_config_hashes

        vllm_engine.use_native_model_classes()
        keys = []
        for index in (0, 1, 0):
            arguments = engine_arguments(setup.recipe, setup.source, 256, torch.device("cuda", index))
            config = EngineArgs(**arguments).create_engine_config()
            keys.append(compute_env_and_config_hashes(config)[1])
    return sorted(field.name for field in fields(EngineArgs)), keys


def test_vllm_takes_the_cuda_arguments_and_keys_compiled_graphs_by_gpu(vllm_ranks, model):
    setup = setup_for(model, "rollout.placement=separate")  # vLLM has no sleep mode on CPUs
    ((names, (first, second, first_again)),) = vllm_ranks(1, _what_vllm_makes_of_the_cuda_arguments, setup)
    assert names == sorted(ARGUMENT_NAMES)
    assert first == first_again != second


def _peak_with_a_sleeping_engine(setup):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    engine = vllm_engine.VllmEngine(setup.recipe, setup.source, 256, own_device(), text_of)
    engine.sleep()
    torch.empty(3 * 2**30, dtype=torch.uint8, device=own_device())  # in place of an update
    peak = engine.peak_gpu_memory() - before
    engine.close()
    return peak / 2**30


def test_the_peak_memory_leaves_out_a_sleeping_engine(vllm_ranks, on_gpus, model):
    if not on_gpus:
        pytest.skip("vLLM's sleep frees memory only on GPUs")
    assert 3 <= vllm_ranks(1, _peak_with_a_sleeping_engine, setup_for(model, "rollout.kv_cache_gib=2"))[0] < 4
