import pytest
import torch

from tests.support import runs, tiny
from tests.support.pool import RankPool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Its sizes suit vLLM's CPU kernels, and its last rows lie beyond the tokenizer."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny"), head_dim=32, intermediate_size=96, vocab_size=131)


@pytest.fixture(scope="package")
def recipe(tmp_path_factory, model):
    """The system prompt fills blocks of the prefix cache. At this rate, stale weights are far off."""
    changes = {"rollout": {"engine": "vllm", "kv_cache_gib": 0.05}, "data": {"system_prompt": "Be small. " * 7}}
    return runs.write_recipe(tmp_path_factory.mktemp("recipe"), model, optim={"lr": 1e-2}, **changes)


@pytest.fixture
def needs():
    def devices(count):
        if DEVICE == "cuda" and torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")

    return devices


@pytest.fixture
def new_ranks(tmp_path, needs):
    """vLLM starts once in a process, so a pool serves one call."""

    def run(size, function, *arguments):
        needs(size)
        pool = RankPool(size, DEVICE, tmp_path)
        try:
            return pool.run(function, *arguments)
        finally:
            pool.close()

    return run
