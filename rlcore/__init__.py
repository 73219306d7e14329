"""Reinforcement learning for language models on Megatron-Core.

The public interface is the `rlcore` command, the recipe keys and `rlcore.rewards`.
Every other module is internal.
"""

__version__ = "0.1.0"
