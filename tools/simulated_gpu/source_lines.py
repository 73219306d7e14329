"""Finding the line of rlcore, or of Megatron, that asked PyTorch for an operation."""

import linecache
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_HERE = Path(__file__).parent
_SKIPPED = (f"{Path(torch.__file__).parent}/", f"{_HERE}/", f"{Path(linecache.__file__).with_name('contextlib.py')}")


class SourceLine(NamedTuple):
    file: str  # from its package on, as in rlcore/trainer/packing.py
    number: int
    function: str
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} in {self.function}: {self.text}"


def calling_line() -> SourceLine:
    """For one of autograd's own operations, this is the line that began the backward pass."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_SKIPPED):
        frame = frame.f_back
    path, number = frame.f_code.co_filename, frame.f_lineno
    file = path.rpartition("-packages/")[2].removeprefix(f"{_HERE.parents[1]}/")
    function = frame.f_code.co_qualname.partition(".<locals>.<")[0]  # a comprehension counts as its function
    return SourceLine(file, number, function, linecache.getline(path, number).strip())
