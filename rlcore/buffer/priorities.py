"""The priority of a group in the replay queue: a plain function, which gets those of `INPUTS` that it names."""

import math
from collections.abc import Callable
from numbers import Real

import numpy as np

from rlcore.algorithms.formula import Formula
from rlcore.buffer.replay import Held
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import RunError, SourceFailed, UserError

INPUTS = ("version", "age", "uses", "rewards", "lengths", "prompt", "task_set")


def linear_decay(version: int, uses: int, decay: float = 0.1) -> float:
    return version - decay * uses


PRIORITIES: dict[str, Callable[..., float]] = {"linear_decay": linear_decay}


class Priority:
    def __init__(self, config: BufferConfig) -> None:
        assert config.priority
        if clashes := sorted(set(INPUTS) & set(config.args)):
            raise UserError(f"buffer.args.{clashes[0]} would hide the built-in {clashes[0]}; rename it")
        self._formula = Formula("buffer.priority", config.priority, PRIORITIES, INPUTS, config.args)
        for name, value in config.args.items():
            if not self._formula.takes(name):
                raise UserError(f"buffer.args.{name} has no effect: {self._formula.label} has no such argument")
            if self._formula.is_builtin and not (_is_finite(value) and value >= 0):
                raise UserError(f"buffer.args.{name}={value!r} must be a number from 0")

    def __call__(self, held: Held, version: int) -> float:
        group = held.group
        scored = [(sample.score.reward, sample.trajectory.mask) for sample in group.samples if sample.score]
        if not scored:  # nothing can be learned from it, and a user's function need not expect that
            return -math.inf
        rewards = np.array([reward for reward, _ in scored])
        lengths = np.array([mask.sum() for _, mask in scored] if self._formula.takes("lengths") else [])
        values = group.version, version - group.version, held.uses, rewards, lengths, group.prompt, group.task_set
        try:
            priority = self._formula(dict(zip(INPUTS, values, strict=True)))
        except RunError as error:
            raise SourceFailed(str(error)) from None
        if not _is_finite(priority):
            raise SourceFailed(f"{self._formula.label} must return a finite number; it returned {priority!r:.80}")
        return float(priority)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real | np.bool_) and math.isfinite(value)
