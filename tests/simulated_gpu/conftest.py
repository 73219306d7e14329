import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.programs import program
from tools.simulated_gpu import native


@pytest.fixture(scope="session")
def simulating():
    """`simulating(function, *args)` calls a function in the one process whose PyTorch takes GPUs to be simulated."""
    program(native.COMPILER)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), native.start) as process:
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.fixture(scope="session")
def update_of(simulating):
    """`update_of(job)` is a simulated update. Tests of the same job share it."""
    from tools.simulated_gpu.update import simulate_update

    return functools.cache(functools.partial(simulating, simulate_update))
