"""`algorithm.statistics`: numbers about the whole batch, for a loss that sees only one reply."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlcore.algorithms.formula import Formula
from rlcore.core.errors import RunError


def checked_statistics(result: Any, statistics: Formula, loss: Formula) -> dict[str, float]:
    """What `statistics` has returned, if the loss can be called with it. Only numbers, since every rank gets them."""
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise RunError(f"{statistics.label} must return a dict of numbers by name; it returned {result!r:.200}")
    numbers = {name: _number(value) for name, value in result.items()}
    for name, number in numbers.items():
        if not math.isfinite(number):
            raise RunError(f"{statistics.label} must return finite numbers, but {name} is {result[name]!r:.80}")
        if name in loss.offered and loss.takes(name):
            raise RunError(f"{statistics.label} returned {name}, which would hide the loss's own {name}; rename it")
    if missing := [name for name in loss.missing if name not in numbers]:
        raise RunError(
            f"{loss.label} has the argument {missing[0]}, which {statistics.label} did not return; it can take the "
            f"arguments {', '.join([*numbers, *loss.offered])}, and any that you set in algorithm.args"
        )
    return numbers


def _number(value: Any) -> float:
    """NaN for what is none."""
    try:
        return float(value) if np.ndim(value) == 0 and not isinstance(value, str | bytes) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan
