"""One simulated GPU: a dispatch mode that sees every operation. CPU tensors stay real, and GPU tensors have no data."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tools.simulated_gpu import memory, rules
from tools.simulated_gpu.costs import Kernel, kernel_of, triton_kernel
from tools.simulated_gpu.rules import DEVICE
from tools.simulated_gpu.source_lines import SourceLine, calling_line
from tools.simulated_gpu.values import Values

aten = torch.ops.aten

_LAUNCH_NOTHING = ("_unsafe_view", "set_", "resize_", "is_pinned", "detach_")
_READ_NOTHING = ("new_empty", "empty_like")
# The host must see the data to know the shape of their result.
_SHAPED_BY_DATA = ("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive")
_FILLED_BYTES = 2**20  # a larger copy to the host, or pinned tensor of zeros, stays untouched and takes no memory


class Wait(NamedTuple):
    """The host stops until the GPU has done all that is queued, and the GPU then idles until the next launch."""

    cause: str
    line: SourceLine


@dataclass
class Trace:
    kernels: list[Kernel] = field(default_factory=list)
    waits: Counter[Wait] = field(default_factory=Counter)
    collectives: Counter[str] = field(default_factory=Counter)
    start: int = 0  # bytes in use
    peak: int = 0


class Gpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.memory, self.pinned = memory.Memory(memory.on_gpu), memory.Memory(memory.pinned)
        self.stage_shape: Sequence[int] = ()  # what the neighbouring pipeline stages announce that they will send
        self._fake, self._values, self._trace = FakeTensorMode(allow_non_fake_inputs=True), Values(), Trace()

    @staticmethod
    def current() -> "Gpu | None":
        return next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Gpu)), None)

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        self._trace = trace = Trace(start=self.memory.now)
        self.memory.peak = self.memory.now
        yield trace
        trace.peak, self._trace = self.memory.peak, Trace()

    def wait(self, cause: str) -> None:
        self._trace.waits[Wait(cause, calling_line())] += 1

    def launch_triton(self, name: str, grid: Sequence[int], arguments: dict[str, Any]) -> None:
        rules.check_triton(name, grid, list(_tensors(arguments.values())))
        self._trace.kernels.append(triton_kernel(name, arguments, self._values))

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # FSDP's part of a parameter; it repeats the operation on the tensor inside
            return NotImplemented
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        kwargs = dict(kwargs or {})
        if torch.is_inference_mode_enabled() and _is_composite(op):  # otherwise autograd has taken it apart
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        inputs = list(_tensors([*args, *kwargs.values()]))
        on_gpu = [each for each in inputs if isinstance(each, FakeTensor)]
        on_host = [each for each in inputs if not isinstance(each, FakeTensor)]
        if op.namespace == "c10d":
            rules.check_collective(op, on_host, on_gpu)
            rules.check_present(op, on_gpu)
            return self._collective(op, args)
        target = kwargs.get("device")
        if target is not None and target.type == "cuda":
            rules.check_target(op, target)
            kwargs["device"] = DEVICE
        elif target is not None and on_gpu:
            return self._to_host(op, args, kwargs)
        elif not on_gpu:
            return self._on_host(op, args, kwargs)
        if op.is_view or op._opname in _LAUNCH_NOTHING:
            return self._faked(op, args, kwargs)
        rules.check_present(op, [] if op._opname in _READ_NOTHING else on_gpu)
        if on_host and op is aten.copy_.default:
            return self._copy(*args, **kwargs)
        if on_host and op is aten._to_copy.default:
            moved = self._faked(aten.empty.memory_format, (args[0].shape,), _made_like(args[0], kwargs))
            return self._copy(moved, args[0], kwargs.get("non_blocking", False))
        if on_gpu:
            rules.check_same_device(op, args[0], on_host)
        return self._launch(op, args, kwargs, inputs)

    def _launch(self, op: OpOverload, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        name = op._opname
        if name in ("_local_scalar_dense", "equal", "allclose"):
            self.wait("item")
            return self._read(args[0]).item() if name == "_local_scalar_dense" else True
        if name in rules.INDEXING and any(not isinstance(each, FakeTensor) for each in _tensors(args[1])):
            self.wait("upload")
        if _is_shaped_by_data(op, args, kwargs):
            self.wait("shape from data")
            result = self._like(self._values.on_cpu(op, args, kwargs))
        else:
            if name in rules.INDEXING and _has_mask(args[1]) and args[2].numel() > 1:  # else it is a masked fill
                self.wait("shape from data")
            result = self._faked(op, args, kwargs)
        outputs = list(_tensors([result]))
        self._values.follow(op, args, kwargs, inputs, outputs)
        if "empty" not in name:
            self._trace.kernels.append(kernel_of(op, args, kwargs, inputs, outputs))
        return result

    def _faked(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        with self._fake:
            result = op(*args, **kwargs)
        if not op.is_view:
            for tensor in _tensors([result]):
                self.memory.count(tensor.untyped_storage())
        return result

    def _like(self, other: Tensor | tuple[Tensor, ...]) -> Any:
        if isinstance(other, tuple):
            return tuple(map(self._like, other))
        return self._faked(aten.empty.memory_format, (other.shape,), {"dtype": other.dtype, "device": DEVICE})

    def _on_host(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op is aten.zero_.default and args[0].nbytes > _FILLED_BYTES and args[0].untyped_storage() in self.pinned:
            return args[0]
        if not kwargs.get("pin_memory"):
            return op(*args, **kwargs)
        result = op(*args, **kwargs | {"pin_memory": False})
        self.pinned.count(result.untyped_storage())
        return result

    def _to_host(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """A copy of a GPU tensor, or a new tensor like it, on the CPU or the meta device."""
        is_async = kwargs.get("non_blocking", False)  # PyTorch then pins the result
        blank = self._on_host(aten.empty.memory_format, (args[0].shape,), _made_like(args[0], kwargs, is_async))
        if op is not aten._to_copy.default or blank.is_meta:
            return self._on_host(op, (blank, *args[1:]), kwargs)
        rules.check_present(op, args[:1])
        return self._copy(blank, args[0], is_async)

    def _copy(self, into: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Between the host and the GPU. CUDA queues a copy only if the host's side is pinned."""
        is_upload = isinstance(into, FakeTensor)
        if not (non_blocking and (source if is_upload else into).untyped_storage() in self.pinned) and into.numel():
            self.wait("upload" if is_upload else "download")
        if torch.broadcast_shapes(source.shape, into.shape) != into.shape:
            raise rules.refusal(f"a tensor of shape {list(source.shape)} is copied into one of {list(into.shape)}")
        if is_upload:
            self._values.write(into, source)
        elif into.nbytes <= _FILLED_BYTES or self._values.of(source) is not None:
            into.copy_(self._read(source))
        return into

    def _read(self, tensor: Tensor) -> Tensor:
        """Unknown values read as 2, so that a gradient's norm is finite and gets clipped."""
        values = self._values.of(tensor)
        return torch.full(tensor.shape, 2).to(tensor.dtype) if values is None else values

    def _collective(self, op: OpOverload, args: Any) -> Any:
        """The other ranks are taken to hold what this one holds."""
        name, outputs = op._opname, list(_tensors(args[:1]))
        self._trace.collectives[name] += 1
        if name == "_allgather_base_" and (own := self._values.of(args[1])) is not None:
            self._values.write(args[0], own.flatten().repeat(args[0].numel() // own.numel()).view(args[0].shape))
        elif name == "recv_" and outputs[0].dtype == torch.int64 and outputs[0].shape == (len(self.stage_shape),):
            self._values.write(outputs[0], torch.tensor(self.stage_shape))
        elif name not in ("send", "broadcast_"):
            for output in outputs:
                self._values.write(output, None)
        work = FakeWork().boxed()
        return work if len(op._schema.returns) == 1 else (args[0], work)


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors(each)


def _is_composite(op: OpOverload) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CUDA)


def _made_like(tensor: Tensor, kwargs: dict[str, Any], is_pinned: bool = False) -> dict[str, Any]:
    return {"dtype": kwargs.get("dtype") or tensor.dtype, "device": kwargs["device"], "pin_memory": is_pinned}


def _has_mask(indices: Iterable[Any]) -> bool:
    return any(each.dtype == torch.bool for each in _tensors(indices))


def _is_shaped_by_data(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return op._opname in _SHAPED_BY_DATA or (op._opname == "index" and _has_mask(args[1]))
