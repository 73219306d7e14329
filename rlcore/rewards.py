"""The built-in rewards, to call from your own: `rewards.accuracy(response=..., answer=...)`."""

from rlcore.tasks.scoring.builtin import accuracy, exact, format, gsm8k_strict, length_penalty, math, partial_accuracy
from rlcore.tasks.scoring.failures import Unavailable

__all__ = ["Unavailable", "accuracy", "exact", "format", "gsm8k_strict", "length_penalty", "math", "partial_accuracy"]
