"""Reinforcement learning for language models on Megatron-Core.

The public interface is the `rlcore` command, the recipe keys, `rlcore.rewards`, and the names that
`rlcore.families` exports. Every other module is internal.
"""

__version__ = "0.1.0"
