import gc
import os

# On tiny inputs, these libraries' threads only spin. They read the variables on import, here and in each new process.
os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
gc.disable()  # until the tests are collected: nearly all that imports make stays alive

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from tests.support import fork_server  # noqa: E402

_STARTING_COLD = ("cold", "faults", "accept", "vllm", "gpu", "simulated", "browser")


def pytest_configure(config):
    """The process that only hands tests to others need not import PyTorch, for which they would all wait."""
    if not config.getoption("numprocesses") or hasattr(config, "workerinput"):
        config.pluginmanager.import_plugin("tests.support.fixtures")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    gc.freeze()  # what has been imported would take most of each collection's time
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    fork_server.is_wanted = not any(item.get_closest_marker(name) for name in _STARTING_COLD)


def pytest_unconfigure():
    gc.unfreeze()
