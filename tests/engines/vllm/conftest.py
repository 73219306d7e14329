"""Every test here has a CPU case and a CUDA case, and `pytest -m gpu` selects the second. vLLM is built for one."""

from importlib.metadata import PackageNotFoundError, version

import pytest
import torch

from tests.support import runs, tiny
from tests.support.pool import RankPool
from tests.support.programs import missing


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Its sizes suit vLLM's CPU kernels, and its last rows lie beyond the tokenizer."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny"), head_dim=32, intermediate_size=96, vocab_size=131)


@pytest.fixture(scope="package")
def recipe(tmp_path_factory, model):
    """The system prompt fills blocks of the prefix cache. At this rate, stale weights are far off."""
    changes = {"rollout": {"engine": "vllm", "kv_cache_gib": 0.05}, "data": {"system_prompt": "Be small. " * 7}}
    return runs.write_recipe(tmp_path_factory.mktemp("recipe"), model, optim={"lr": 1e-2}, **changes)


@pytest.fixture(autouse=True)
def on_gpus(device_type):
    try:
        built_for = "cpu" if "cpu" in version("vllm") else "cuda"
    except PackageNotFoundError:
        missing("vLLM")
    if built_for != device_type:
        pytest.skip(f"the installed vLLM is built for {built_for}")
    return device_type == "cuda"


@pytest.fixture
def needs(on_gpus):
    def devices(count):
        if on_gpus and torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")

    return devices


@pytest.fixture(scope="package")
def vllm_pools():
    """Apart from the other tests' pools, because vLLM changes the process that imports it."""
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def vllm_ranks(vllm_pools, device_type, needs, tmp_path_factory):
    """`vllm_ranks(2, function, *arguments)` calls a function on two ranks, in which vLLM may have run before."""

    def run(size, function, *arguments):
        needs(size)
        if (size, device_type) not in vllm_pools or not vllm_pools[size, device_type].is_open:
            vllm_pools[size, device_type] = RankPool(size, device_type, tmp_path_factory.mktemp("pool"))
        return vllm_pools[size, device_type].run(function, *arguments)

    return run
