"""Reinforcement learning for language models on Megatron-Core.

The public interface is the `rlcore` command, the recipe keys, and the names that `rlcore.rewards`,
`rlcore.workflows` and `rlcore.families` export. Every other module is internal.
"""

__version__ = "0.1.0"
