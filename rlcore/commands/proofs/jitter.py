"""A reward for random models. It has a file of its own, because a reward's process imports all that its file does."""

import zlib

JITTER = f"{__file__}:jitter"  # as a recipe names it


def jitter(response: str) -> float:
    """A random model earns the same for every reply, and would then get no gradient. This differs within each group."""
    return zlib.crc32(response.encode(errors="replace")) / 2**32
