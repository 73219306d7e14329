"""Reinforcement learning for language models on Megatron-Core.

The public interface is the `rlcore` command, the recipe keys, the names below, and those that `rlcore.rewards`,
`rlcore.workflows` and `rlcore.families` export. Every other module is internal.
"""

from rlcore.core.version import __version__

# Nothing more is imported yet: under `python -m rlcore`, a user's math.py would still hide the real one.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rlcore.commands.python_api import EvalResult, SetScore, TrainResult, evaluate, train
    from rlcore.core.errors import RunError, UserError
    from rlcore.monitor.diagnosis.finding import Finding

__all__ = [
    "EvalResult",
    "Finding",
    "RunError",
    "SetScore",
    "TrainResult",
    "UserError",
    "__version__",
    "evaluate",
    "train",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'rlcore' has no attribute {name!r}")
    from rlcore.commands import python_api

    return getattr(python_api, name)
