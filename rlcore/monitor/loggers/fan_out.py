"""The loggers that a recipe asks for, fed together."""

import importlib.util
from collections.abc import Callable
from dataclasses import fields
from functools import partial

from rlcore.algorithms.formula import Formula
from rlcore.config.schema.running import LogConfig
from rlcore.core.errors import UserError
from rlcore.monitor.console import warn
from rlcore.monitor.loggers.guarded import GuardedLogger
from rlcore.monitor.loggers.protocol import Logger, RunInfo, SampleRecord
from rlcore.monitor.loggers.tensorboard import TensorBoardLogger
from rlcore.monitor.loggers.wandb import WandbLogger
from rlcore.monitor.metrics import Metrics

Makers = dict[str, Callable[[RunInfo], Logger]]
CATCH_UP_SECONDS, CLOSE_SECONDS = 5.0, 60.0
_INPUTS = [field.name for field in fields(RunInfo)]


def logger_makers(config: LogConfig) -> Makers:
    """Refuses what is wrong in the recipe. Whatever fails later is only a warning."""
    makers: Makers = {}
    if config.tensorboard and importlib.util.find_spec("tensorboard"):
        makers["TensorBoard"] = TensorBoardLogger
    elif config.tensorboard:  # a cluster's image may lack it
        warn("TensorBoard is not installed, so the run has no tensorboard/")
    if config.wandb.project:
        if not getattr(importlib.util.find_spec("wandb"), "origin", None):  # a folder of its logs is no package
            raise UserError("log.wandb.project needs Weights & Biases; run `pip install wandb`")
        makers["W&B"] = partial(WandbLogger, config.wandb)
    for reference in (each for each in config.custom if ":" not in each):
        raise UserError(f"log.custom={reference} must be file.py:Class or package.module:Class")
    own = [Formula("log.custom", reference, {}, _INPUTS, config.args) for reference in config.custom]
    for name in config.args:
        if name in _INPUTS:
            raise UserError(f"log.args.{name} would hide the built-in {name}; rename it")
        if not any(each.takes(name) for each in own):
            raise UserError(f"log.args.{name} has no effect: none of log.custom has such an argument")
    return makers | {each.name: partial(_users_logger, each) for each in own}


def _users_logger(make: Formula, run: RunInfo) -> Logger:
    logger: Logger = make(vars(run))
    if not hasattr(logger, "log"):
        raise UserError(f"{make.label} gave {logger!r:.80}, which has no method log(step, metrics)")
    return logger


class Loggers:
    def __init__(self, config: LogConfig, makers: Makers, run: RunInfo) -> None:
        self._config = config
        self._all = [GuardedLogger(name, partial(make, run)) for name, make in makers.items()]

    def log(self, step: int, metrics: Metrics) -> None:
        for logger in self._all:
            logger.call("log", step, {name: float(value) for name, value in metrics.items()})

    def log_samples(self, step: int, total: int, record_at: Callable[[int], SampleRecord]) -> None:
        """They are taken evenly, so that they answer different prompts."""
        count = min(self._config.samples, total)
        if count and (step == 1 or step % self._config.samples_every == 0):
            for logger in self._all:
                logger.call("log_samples", step, [record_at(at * total // count) for at in range(count)])

    def catch_up(self) -> None:
        for logger in self._all:
            logger.catch_up(CATCH_UP_SECONDS)

    def close(self) -> None:
        for logger in self._all:
            logger.close(CLOSE_SECONDS)
