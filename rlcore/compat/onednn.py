"""On CPUs, oneDNN compiles a kernel for each shape of a bf16 product, and it and PyTorch each keep 1,024 of them.

Replies have every length, so a rank would grow by over 400 MiB during its first hundreds of steps.
"""

import os

_KERNELS = 256  # the layers of a pass share their shapes, which must all fit


def keep_fewer_kernels() -> None:
    """Call it before the first product."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KERNELS))
