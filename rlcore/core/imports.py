"""Importing PyTorch, Megatron and transformers, of which the garbage collector would take nearly a third."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

freezes = 0  # how often `heavy_imports` has frozen objects; `gc.get_freeze_count` would walk them all


@contextmanager
def heavy_imports() -> Iterator[None]:
    """What they make lives as long as the process, so no later collection needs to walk it either."""
    global freezes
    before, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before + 500:  # else they were here already, and so may objects be that will die
            gc.freeze()
            freezes += 1
        if was_enabled:
            gc.enable()


@atexit.register
def _thaw() -> None:
    if "triton" in sys.modules:  # its bindings would report frozen objects as pages of leaks
        gc.unfreeze()
