"""Settings of CUDA, PyTorch, glibc and oneDNN whose defaults do not suit training, or that NVIDIA's images change."""

import ctypes
import os

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_KERNELS = 256  # the layers of a pass share their shapes, which must all fit


def prepare_cuda() -> None:
    """Call it before the process first uses CUDA, which reads these variables only once."""
    # With TP, Megatron starts a collective and then the product that hides it. One queue keeps them in that order.
    # It is set at every layout, because torchrun's ranks open their GPUs before they learn the recipe.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    # Transformer Engine asks cuBLAS for TF32 itself, whatever PyTorch's setting is. Only this variable forbids it.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def keep_fp32_exact() -> None:
    """NVIDIA's images set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, with which an fp32 product keeps only 10 bits.

    A bf16 run has fp32 products too: the router, the value head and the merge of a LoRA adapter.
    """
    torch.set_float32_matmul_precision("highest")


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, so each step would fault its activations in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def keep_fewer_kernels() -> None:
    """Call it before the first matrix product.

    On CPUs, oneDNN compiles a kernel for each shape of a bf16 product, and it and PyTorch each keep 1,024 of them.
    Replies have every length, so a rank would grow by over 400 MiB during its first hundreds of steps.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KERNELS))
