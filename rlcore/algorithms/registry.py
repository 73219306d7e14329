"""An algorithm is an advantage function, a loss and a list of roles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlcore.algorithms import advantages, losses
from rlcore.config.schema import AlgorithmConfig
from rlcore.core.batch import TrainGroup
from rlcore.core.trajectory import Group
from rlcore.core.workers import Role


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[Sequence[Group]], list[TrainGroup]]
    loss: losses.Loss
    roles: tuple[Role, ...]


def _grpo(config: AlgorithmConfig) -> Algorithm:
    roles: tuple[Role, ...] = ("policy", "reference") if config.kl_coef > 0 else ("policy",)
    return Algorithm(advantages.grpo, losses.clipped_policy_loss, roles)


_ALGORITHMS = {"grpo": _grpo}


def algorithm_for(config: AlgorithmConfig) -> Algorithm:
    return _ALGORITHMS[config.name](config)
