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


class _Stream(torch.cpu.Stream):
    """The MoE dispatcher waits for its copies to the host, of which a CPU makes none."""

    def record_event(self) -> Any:
        return torch.cpu.Event()


def _all_gather(outputs: list[torch.Tensor], own: torch.Tensor, group: Any = None, **options: Any) -> Any:
    """Experts with TP gather parts of unequal size, which NCCL can do and gloo cannot."""
    if all(output.shape == own.shape for output in outputs):
        return torch.distributed.all_gather(outputs, own, group=group, **options)
    outputs[torch.distributed.get_rank(group)].copy_(own)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


def _all_to_all_single(output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
    """The MoE dispatcher turns its split sizes from tensors into numbers only while it copies them off a GPU."""
    options = {name: value.tolist() if torch.is_tensor(value) else value for name, value in options.items()}
    return torch.distributed.all_to_all_single(output, own, **options)


def redirect_cuda_to_cpu() -> None:
    """Covers the Megatron modules that are imported by now."""
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=torch.cpu.synchronize,
        Stream=_Stream,
        stream=torch.cpu.stream,
        current_stream=torch.cpu.current_stream,
        default_stream=torch.cpu.current_stream,
        is_current_stream_capturing=lambda: False,
        get_rng_state=torch.get_rng_state,
        manual_seed=torch.manual_seed,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}
    distributed = _Overlay(torch.distributed, all_gather=_all_gather, all_to_all_single=_all_to_all_single)
    stand_in = _Overlay(torch, cuda=cuda, distributed=distributed, **factories)
    for name, module in sys.modules.copy().items():  # another thread may import meanwhile
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )


def replace_linear_product(linear: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
    """Megatron's linear layers have no setting for their forward product, which is `torch.matmul(input, weight.t())`.

    `linear` takes its place. It gets the input [tokens, inputs] and the weight, and need not be differentiable.
    Call this after `redirect_cuda_to_cpu`.
    """

    def matmul(left: torch.Tensor, right: torch.Tensor, **options: Any) -> torch.Tensor:
        if options or torch.is_grad_enabled() or right.dim() != 2 or not right.T.is_contiguous():
            return torch.matmul(left, right, **options)
        output = linear(left.flatten(0, -2), right.T)
        # Megatron's autograd functions must not return a view, which nobody could then change in place.
        return torch.ops.aten._unsafe_view.default(output, (*left.shape[:-1], right.shape[1]))

    layers = vars(sys.modules["megatron.core.tensor_parallel.layers"])
    if "matmul" not in vars(layers["torch"]):
        layers["torch"] = _Overlay(layers["torch"], matmul=matmul)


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
