"""Megatron-Core on CPUs.

Megatron names CUDA directly: `device="cuda"`, `torch.cuda.current_device()`, CUDA's random state. Its maths and
its collectives need none of that, so inside its modules, and only there, `torch` becomes a stand-in that
answers with the CPU.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

_CPU = torch.device("cpu")
_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange")


class _Overlay(ModuleType):
    """A module with some names replaced."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def redirect_cuda_to_cpu() -> None:
    """Covers the Megatron modules that are imported by now."""
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=torch.cpu.synchronize,
        Stream=torch.cpu.Stream,
        stream=torch.cpu.stream,
        current_stream=torch.cpu.current_stream,
        default_stream=torch.cpu.current_stream,
        is_current_stream_capturing=lambda: False,
        get_rng_state=torch.get_rng_state,
        manual_seed=torch.manual_seed,
    )
    stand_in = _Overlay(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )


@contextmanager
def tensors_pass_for_cuda(device: torch.device) -> Iterator[None]:
    """For constructors only: a tied embedding calls `.cuda()`, and the optimizer insists on CUDA type names."""
    if device.type != "cpu":
        yield
        return
    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    with patch.object(torch.Tensor, "type", cuda_type), patch.object(torch.Tensor, "cuda", lambda tensor: tensor):
        yield
