"""Which task each draw gets. It is a function of the draw's number, so the data position is one integer."""

import functools

import numpy as np
from numpy.typing import NDArray


def task_index(draw: int, task_count: int, seed: int) -> int:
    """Each epoch is a new shuffle of all tasks. A step may span the end of one."""
    epoch, place = divmod(draw, task_count)
    return int(_shuffle(task_count, seed, epoch)[place])


@functools.lru_cache(maxsize=2)
def _shuffle(task_count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(task_count)
