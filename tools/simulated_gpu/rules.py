"""Which tensors CUDA and NCCL accept. Fake tensors let more through: a CPU index in `embedding`, for example."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from tools.simulated_gpu.source_lines import calling_line

DEVICE = torch.device("cuda", 1)  # not 0, so that code which assumes the first GPU fails

INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # they upload CPU indices and scalars themselves
_TAKE_CPU_SCALARS = ("fill", "masked_fill", "_foreach_")  # as the element-wise operations do
_LARGEST_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)


class DeviceError(RuntimeError):
    """A real GPU would raise an error here, or read freed memory."""


def refusal(problem: str) -> DeviceError:
    return DeviceError(f"{problem}, at {calling_line()}")


def check_target(op: OpOverload, device: torch.device) -> None:
    if device.index not in (None, DEVICE.index):
        raise refusal(f"{op} puts a tensor on {device}, and this rank has {DEVICE}")


def check_collective(op: OpOverload, on_host: Sequence[Tensor], on_gpu: Sequence[Tensor]) -> None:
    if on_host:
        raise refusal(f"NCCL would refuse the CPU tensor of shape {list(on_host[0].shape)} in {op}")
    if op._opname in ("send", "recv_", "allreduce_", "broadcast_", "alltoall_base_"):
        for tensor in on_gpu:
            if not torch._prims_common.is_non_overlapping_and_dense_or_false(tensor):
                raise refusal(f"NCCL would refuse the tensor with gaps, of strides {tensor.stride()}, in {op}")


def check_same_device(op: OpOverload, first: object, on_host: Sequence[Tensor]) -> None:
    """For an operation that has a GPU tensor and is no copy. `first` is its first argument."""
    name = op._opname
    for tensor in on_host:
        if name in INDEXING:
            is_allowed = tensor is not first and not (tensor.dim() and tensor.is_floating_point())
        else:
            takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(_TAKE_CPU_SCALARS)
            is_allowed = takes_scalars and tensor.dim() == 0 and not (tensor is first and name.endswith("_"))
        if not is_allowed:
            raise refusal(f"{op} mixes GPU tensors with a CPU tensor of shape {list(tensor.shape)}")


def check_triton(kernel: str, grid: Sequence[int], tensors: Sequence[Tensor]) -> None:
    """Such a kernel gets only addresses, and takes the numbers behind each to lie without gaps."""
    if not all(0 < size <= limit for size, limit in zip(grid, _LARGEST_GRID, strict=False)):
        raise refusal(f"CUDA would refuse the grid {grid} of {kernel}")
    for tensor in tensors:
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise refusal(f"{kernel} gets a tensor on {tensor.device} with strides {tensor.stride()}")
    check_present(kernel, tensors)


def check_present(op: OpOverload | str, on_gpu: Sequence[Tensor]) -> None:
    for tensor in on_gpu:
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise refusal(f"{op} uses an offloaded tensor of shape {list(tensor.shape)}")
