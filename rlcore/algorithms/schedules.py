"""The learning rate as a function of the step, so that there is no scheduler state to drift."""

import math

from rlcore.config.schema.learning import OptimConfig


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The rate for all mini-batches of `step`, counted from 1. No step is wasted on a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (total_steps - config.warmup_steps)
    factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factor[config.schedule]
