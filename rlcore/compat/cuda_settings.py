"""Settings of CUDA and PyTorch whose defaults do not suit training, or that NVIDIA's images change."""

import os

import torch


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
