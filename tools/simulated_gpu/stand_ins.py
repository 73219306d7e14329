"""All that is replaced in a simulating process. They are PyTorch's and Triton's, not rlcore's or Megatron's."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from rlcore.compat.megatron_import import import_megatron
from tools.simulated_gpu.gpu import Gpu
from tools.simulated_gpu.rules import DEVICE
from tools.simulated_gpu.triton_launches import import_kernels


def install() -> None:
    import_megatron()  # first: on import, it and PyTorch's compiler probe the real machine
    torch.set_num_threads(1)
    _driver()
    import_kernels()
    _tensor_methods()
    _process_groups()
    torch.autograd.set_multithreading_enabled(False)  # the backward pass stays in this thread, with its source lines
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="cuda") then uploads where the mode sees it


def _synchronize(*_: Any) -> None:
    if gpu := Gpu.current():
        gpu.wait("synchronize")


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Event:
    __init__ = record = wait = _nothing
    synchronize = _synchronize


class _Stream:
    """Work runs in the order in which it is queued, so only the host's waits matter."""

    __init__ = wait_stream = wait_event = _nothing
    synchronize = _synchronize

    def record_event(self, *_: Any) -> _Event:
        return _Event()


class _Generator:
    """Nothing in training is random, but Megatron saves and restores the GPU's generator."""

    manual_seed = set_state = _nothing

    def get_state(self) -> Tensor:
        return torch.zeros(16, dtype=torch.uint8)


def _driver() -> None:
    """`torch.cuda` answers as an H100. It still calls itself unavailable, or fake tensors would open a real context."""
    stream = _Stream()
    h100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        _lazy_call=lambda call, **_: None,
        current_device=lambda: DEVICE.index,
        get_device_properties=lambda device=None: h100,
        is_current_stream_capturing=lambda: False,
        synchronize=_synchronize,
        Event=_Event,
        Stream=_Stream,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        stream=contextlib.nullcontext,
        default_generators=(_Generator(),) * (DEVICE.index + 1),
    )
    vars(torch.accelerator).update(current_stream=lambda device=None: stream)
    vars(torch.cuda.random).update(
        _lazy_init=lambda: None, _lazy_call=lambda call, **_: None, current_device=lambda: DEVICE.index
    )


def _tensor_methods() -> None:
    """Those that go around the dispatcher, or treat fake tensors in a way of their own."""
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        resize(storage, size)
        if (gpu := Gpu.current()) and storage in gpu.memory:
            gpu.memory.count(storage)
        return storage

    replacements = [
        (torch.UntypedStorage, "resize_", counted_resize),
        (Tensor, "pin_memory", lambda tensor: torch.empty_like(tensor, pin_memory=True).copy_(tensor)),
        (FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()),
        (FakeTensor, "record_stream", _nothing),
        (torch.nn.Module, "_apply", _apply),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


@torch.no_grad()
def _apply(model: torch.nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> torch.nn.Module:
    """`Module.to` keeps the attributes of a real parameter, such as Megatron's marks, and drops a fake one's."""
    for module in model.modules() if recurse else [model]:
        for name, old in module._parameters.items():
            if old is not None and (moved := convert(old)) is not old:
                module._parameters[name] = new = torch.nn.Parameter(moved, old.requires_grad)
                vars(new).update(vars(old) | vars(new))
        module._buffers.update({name: convert(old) for name, old in module._buffers.items() if old is not None})
    return model


def _process_groups() -> None:
    """No other rank exists. Every group is of PyTorch's `fake` kind, and every peer has this rank's objects."""
    new_group = dist.new_group

    @functools.wraps(new_group)
    def fake_group(*args: Any, **options: Any) -> Any:
        options.update(backend="fake", pg_options=None)
        return new_group(*args, **options)

    def all_gather_object(gathered: list[Any], own: Any, group: Any = None) -> None:
        gathered[:] = [own] * len(gathered)

    vars(dist).update(new_group=fake_group, all_gather_object=all_gather_object)
