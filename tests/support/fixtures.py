"""The fixtures that all tests can use. conftest.py loads them."""

import copy
import functools

import pytest
import torch
from omegaconf import OmegaConf

from rlcore.config import compose
from tests.support import any_decoder, families, runs, tiny
from tests.support.pool import RankPool
from tests.support.postgres import running_postgres

torch.set_num_threads(1)  # on tiny models, further threads only wait for each other


@pytest.fixture(scope="session", autouse=True)
def row_cache_outside_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLCORE_ROW_CACHE", str(tmp_path_factory.mktemp("row_cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def shipped_recipes_composed_once():
    """Hydra takes most of a recipe's loading, and thousands of tests load the same few files, which none changes."""
    real, composed = compose._compose, {}

    def remembered(primary, folders):
        if set(folders) != {compose.SHIPPED}:
            return real(primary, folders)
        if (key := repr(OmegaConf.to_container(primary))) not in composed:
            composed[key] = real(primary, folders)
        return copy.deepcopy(composed[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "_compose", remembered)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """`family_model("qwen3")` is a folder that tests share, and so must not change."""
    return functools.cache(lambda name, **changes: families.save_family(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(scope="session")
def any_model(tmp_path_factory):
    """Likewise for any type that transformers knows."""
    return functools.cache(
        lambda kind, **changes: any_decoder.save_tiny(tmp_path_factory.mktemp(kind), kind, **changes)
    )


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    return tiny.save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="session")
def supervised_recipe(tmp_path_factory, tiny_model):
    return runs.write_supervised_recipe(tmp_path_factory.mktemp("supervised"), tiny_model)


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory, tiny_model):
    return runs.write_recipe(tmp_path_factory.mktemp("recipe"), tiny_model)


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["jsonl", "sqlite", "postgres"])
def new_store(request, tmp_path):
    """A value for `buffer.store`."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return {"jsonl": f"{tmp_path}/new/groups.jsonl", "sqlite": f"sqlite:///{tmp_path}/new/groups.db"}[request.param]


@pytest.fixture(scope="session")
def pool_of(tmp_path_factory):
    pools = {}

    def pool(size, device_type):
        if device_type == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if (size, device_type) not in pools or not pools[size, device_type].is_open:
            pools[size, device_type] = RankPool(size, device_type, tmp_path_factory.mktemp("pool"))
        return pools[size, device_type]

    yield pool
    for each in pools.values():
        each.close()


@pytest.fixture(scope="session")
def cpu_ranks(pool_of):
    """`cpu_ranks(4).run(function)` calls a function on four ranks."""
    return lambda size: pool_of(size, "cpu")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def ranks(pool_of, device_type):
    """Like `cpu_ranks`, but the test runs once on CPUs and once on GPUs."""
    return lambda size: pool_of(size, device_type)
