"""The built-in rewards, to call from your own: `rewards.accuracy(response=..., answer=...)`."""

from rlcore.tasks.builtin_rewards import accuracy, exact, math

__all__ = ["accuracy", "exact", "math"]
