"""Two failures that PyTorch raises as a plain `RuntimeError`, so that only their text tells them from any other.

If a later PyTorch words them differently, the run still fails in the same way, only with a less helpful message.
"""

import torch

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "ncclRemoteError")
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory")  # the CPU allocator's, and CUDA's outside PyTorch's own


def is_lost_peer(error: Exception) -> bool:
    """A collective has failed because another rank is gone."""
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
