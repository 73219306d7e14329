"""vLLM shares its process with the trainer, with transformers, and with the runs that come after it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from rlcore.core.engine import Sampling
from rlcore.engines.generation import generate
from tests.support import oracle
from tests.support.engines import requests
from tests.support.parity import assert_matches_transformers
from tests.support.runs import assert_in_sync, environment
from tests.support.workers import build, random_groups, setup_for

pytestmark = pytest.mark.vllm
SIZES = {"head_dim": 32, "hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 96}
PROGRAM = """
import json, sys
import rlcore

recipe, larger_model = sys.argv[1:]
first = rlcore.train(recipe, {"run.dir": "first", "parallel.dp": 2})
second = rlcore.train(recipe, {"run.dir": "second", "parallel.tp": 2, "rollout.tp": 2, "model.path": larger_model})
result = rlcore.evaluate(first, checkpoints=["final"])
print(json.dumps([result.score().metrics["reward"], first.series("eval/heldout/reward")[3]]))
"""


def _transformers_logprobs(folder):
    ids = np.arange(3, 40, dtype=np.int32)
    return oracle.token_logprobs(oracle.load(folder), ids[:9], ids[9:], 1.0)[0].detach().numpy()


def _generate_then_use_transformers(setup):
    worker = build(setup)
    worker.sync_weights(0)
    generate(worker.engine, requests(Sampling(4, 1.0)))
    logprobs = _transformers_logprobs(setup.source.folder)
    module = type(worker.engine._model).__module__
    worker.close()
    return logprobs, module.startswith("vllm.model_executor.models.transformers")


def _with_vllm_beside_it(function, setup, *arguments):
    """`function` builds one worker, which is closed afterwards."""
    workers = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.parity.build", lambda setup: workers.append(build(setup)) or workers[0])
        result = function(setup, *arguments)
    workers[0].close()
    return result


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_transformers_and_the_trainer_are_unchanged_beside_it(vllm_ranks, model, family_model, family):
    """vLLM's own choice for these families is its transformers back end."""
    folder = model if family == "llama" else family_model(family, **SIZES)
    setup = setup_for(folder, "rollout.engine=vllm rollout.kv_cache_gib=0.05")
    ((logprobs, has_back_end),) = vllm_ranks(1, _generate_then_use_transformers, setup)
    assert not has_back_end
    oracle.assert_close(logprobs, _transformers_logprobs(folder), "transformers' log-probs")

    class Pool:
        def run(self, function, *arguments):
            return vllm_ranks(1, _with_vllm_beside_it, function, *arguments)

    assert_matches_transformers(lambda _: Pool(), setup, random_groups([(9, [1, 31, 4]), (14, [5, 40])]))


def _leftovers(setups):
    """After each worker: vLLM's tensors that are still there, the process's groups, and its place in the job."""
    found = []
    for setup in setups:
        worker = build(setup)
        worker.sync_weights(0)
        generate(worker.engine, requests(Sampling(4, 1.0)))
        caches = worker.engine._vllm.model_executor.driver_worker.model_runner.kv_caches
        storages = [StorageWeakRef(each.untyped_storage()) for each in [*worker.engine._model.parameters(), *caches]]
        del caches
        worker.close()
        place = [os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        found.append((sum(not each.expired() for each in storages), len(dist.distributed_c10d._world.pg_map), place))
    return found


def test_it_leaves_no_tensor_and_no_group_behind(vllm_ranks, model, family_model):
    settings = "rollout.engine=vllm rollout.kv_cache_gib=0.05 parallel.dp=2"
    setups = [setup_for(family_model("qwen3_moe", **SIZES), f"{settings} rollout.tp=2"), setup_for(model, settings)]
    for rank, found in enumerate(vllm_ranks(2, _leftovers, setups)):
        assert found == [(0, 1, [str(rank), str(rank), "2"])] * 2


def test_a_program_trains_twice_and_evaluates_under_torchrun(needs, on_gpus, recipe, model, family_model, tmp_path):
    needs(2)
    larger = family_model("qwen3", **SIZES)
    (tmp_path / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "rlcore.cluster.torchrun"]
    words = [*torchrun, "--nproc-per-node=2", "program.py", recipe, larger]
    result = subprocess.run(words, capture_output=True, text=True, env=environment(on_gpus), cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_in_sync(tmp_path / "first", model)
    assert_in_sync(tmp_path / "second", larger)
    evaluated, at_the_end_of_the_run = json.loads(result.stdout.splitlines()[-1])
    assert evaluated == at_the_end_of_the_run
