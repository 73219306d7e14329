"""Where a run goes, and what it saves and logs."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rlcore.config.setting import (
    NOT_EMPTY,
    Rule,
    above,
    at_least,
    at_most,
    below,
    block,
    needs,
    one_of,
    setting,
    training_needs,
)

_DEADLINE = above(0), at_most(500_000)  # below the timeout of a collective
_SAVES = training_needs(lambda at: at.block.enabled, "checkpoint.enabled is false")


def _is_commit_entry(entry: str) -> bool:
    return bool(re.fullmatch(r".+@.+=[0-9a-f]{40}", entry))


def _is_date(text: str) -> bool:
    try:
        datetime.fromisoformat(text)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class RayConfig:
    address: str | None = setting(None, NOT_EMPTY)
    """The running Ray cluster to join: `HOST:PORT` of its head, or `auto`."""
    min_nodes: int = setting(1, at_least(1))
    """Wait until the cluster has this many nodes."""
    wait_seconds: float = setting(60.0, above(0), below(1_000_000))
    """How many seconds to wait for nodes to join, and for devices to come free. The time in which an autoscaler starts
    nodes does not count."""
    device: str = setting("auto", one_of("auto", "cuda", "cpu"))
    """The kind of device that the ranks run on. `auto` is `cuda` if there is a GPU, or an autoscaler that may start
    one."""


@dataclass(frozen=True)
class CheckpointConfig:
    enabled: bool = True
    """Save checkpoints. With false, the run can neither resume nor restart after a failure."""
    every: int = setting(50, at_least(0), training_needs(lambda at: at.block.enabled or at.value == 0, _SAVES.reason))
    """Save every this many steps; 0 switches that off. A run always saves when it is stopped and at its end."""
    every_minutes: float = setting(
        30.0, at_least(0), needs(lambda at: at.block.enabled or at.value == 0, _SAVES.reason)
    )
    """Also save often enough that a kill loses at most about this many minutes of work; 0 switches that off. A
    checkpoint that is saved only for this reason is replaced by the next one."""
    keep: int | None = setting(2, Rule(lambda count: count > 0, "must be at least 1, or null to keep all"), _SAVES)
    """How many of the newest checkpoints are kept. Null keeps all."""
    best: str | None = setting(None, NOT_EMPTY, _SAVES)
    """Also keep the checkpoint with the best value of this evaluation metric, such as `eval/heldout/accuracy`."""
    best_mode: str = setting(
        "auto", one_of("auto", "max", "min"), training_needs(lambda at: at.block.best, "checkpoint.best is not set")
    )
    """Whether the highest or the lowest value of `checkpoint.best` is best. `auto` is `min` for a loss, and otherwise
    `max`."""
    overlap: bool = setting(False, _SAVES)
    """Write checkpoints in the background while training continues. It needs a copy of the state in host memory."""
    start_from: str | None = setting(None, NOT_EMPTY, names="folder")
    """Start a new run from another run's checkpoint, with its whole state, including the optimizer's. Give the
    checkpoint's folder or the run's."""


@dataclass(frozen=True)
class WandbConfig:
    project: str | None = setting(None, NOT_EMPTY)
    """The Weights & Biases project. Setting it switches logging to W&B on."""
    entity: str | None = setting(None, NOT_EMPTY)
    """The W&B team or user. Null is your default."""
    name: str | None = setting(None, NOT_EMPTY)
    """The run's name in W&B. Null is the name of the run's folder."""
    group: str | None = setting(None, NOT_EMPTY)
    """The W&B group, which shows several runs together. In a sweep, null is the sweep's name."""
    tags: list[str] = setting([], NOT_EMPTY)
    """The run's tags in W&B."""
    mode: str | None = setting(None, one_of("online", "offline"))
    """`offline` only writes to the run's folder, from which `wandb sync` uploads later. Null follows the variable
    `WANDB_MODE`."""


@dataclass(frozen=True)
class LogConfig:
    tensorboard: bool = True
    """Write `tensorboard/` in the run's folder."""
    custom: list[str] = setting([], NOT_EMPTY, names="code", passed="itself")
    """Your own loggers, each `file.py:Class` or `package.module:Class`."""
    args: dict[str, Any] = setting({}, needs(lambda at: at.block.custom, "log.custom is empty"))
    """Extra keyword arguments for your own loggers."""
    samples: int = setting(8, at_least(0), at_most(256))
    """How many of a step's samples are sent to the loggers."""
    samples_every: int = setting(10, at_least(1))
    """Send samples to the loggers every this many steps. The first step's are always sent."""
    wandb: WandbConfig = block(
        WandbConfig, needs(lambda at: at.value.project, "log.wandb.project is not set", but=["project"])
    )


@dataclass(frozen=True)
class DeadlineConfig:
    start: float = setting(3600.0, *_DEADLINE)
    """Seconds for the ranks to build and load their models."""
    rollout: float = setting(1800.0, *_DEADLINE)
    """Seconds for an engine to finish one decode step, including the prompts that it reads in that step. An episode
    worker must also show that it is alive this often."""
    forward: float = setting(7200.0, *_DEADLINE)
    """Seconds for one forward pass over a batch."""
    update: float = setting(7200.0, *_DEADLINE)
    """Seconds for the update on one mini-batch."""
    weight_sync: float = setting(1800.0, *_DEADLINE)
    """Seconds for one weight sync from the trainer to the engines."""
    save: float = setting(3600.0, *_DEADLINE)
    """Seconds to write a checkpoint or `final/`."""


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = setting(None, NOT_EMPTY, per_launch=True)
    """The run's folder: a new or empty one, or an existing run's to resume it. Null is `runs/<recipe>-<id>`, where the
    id is Slurm's job id or else a unique one."""
    mode: str = setting("both", one_of("both", "explore", "train"))
    """`both` generates samples and trains on them. `explore` only generates, into `buffer.store`. `train` only trains,
    on what is in that store."""
    allow_changes: bool = setting(False, per_launch=True)
    """Resume even though the model, the algorithm or the data have changed since the checkpoint."""
    max_restarts: int = setting(3, at_least(0))
    """On Ray: how many times one command restarts the workers after a failure, each time from the newest checkpoint."""
    max_minutes: float | None = setting(None, above(0))
    """Save a checkpoint and stop after this many minutes."""
    margin_minutes: float = setting(5.0, above(0))
    """Under Slurm: save and stop this many minutes before the allocation ends, but never in its first half."""
    profile_steps: list[int] = setting([], at_least(1))
    """The steps to profile. Each rank writes a trace of them."""
    commits: list[str] = setting([], Rule(_is_commit_entry, "must each be NAME@REVISION=COMMIT, as a run saves them"))
    """Filled in by the run: the commit to which each name on the Hub resolved. A resume uses the same commits."""
    date: str | None = setting(None, Rule(_is_date, "must be a date such as 2026-03-31, and may have a time"))
    """The date that a chat template shows as today's. A run fills it in at its start, and a resume uses the same
    date."""
    deadline: DeadlineConfig = block(DeadlineConfig)
    """Time limits for each kind of call to the ranks. A call that takes longer counts as a hang."""
