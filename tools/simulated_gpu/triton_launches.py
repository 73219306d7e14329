"""A stand-in for Triton, whose kernels go around PyTorch. A launch tells the simulated GPU its arguments."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from tools.simulated_gpu.gpu import Gpu


class _Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self._name, self._parameters = function.__name__, list(inspect.signature(function).parameters)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **named: Any) -> None:
            gpu = Gpu.current()
            assert gpu
            gpu.launch_triton(self._name, grid, dict(zip(self._parameters, args, strict=False)) | named)

        return launch


def _jit(function: Callable[..., None] | None = None, **_: Any) -> Any:
    return _Kernel(function) if function else _Kernel


def import_kernels() -> None:
    """Only rlcore's kernels get the stand-in. PyTorch would take it for the real one."""
    language = SimpleNamespace(tensor=object, constexpr=object)
    stand_ins: dict[str, Any] = {"triton": SimpleNamespace(jit=_jit, language=language), "triton.language": language}
    real = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    import_module("rlcore.kernels.gpu")
    for name in stand_ins:
        del sys.modules[name]
    sys.modules.update(real)
