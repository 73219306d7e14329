"""The fused passes for GPUs, in Triton. Importing this package imports Triton.

A model's sizes are compile-time constants. The number of tokens is not, so no pack's length causes a compilation.
No kernel uses atomics, so each gives the same bits every time.
"""

import torch
from torch import Tensor

from rlcore.kernels.gpu import attention, delta_rule, gate, logits, norm, rotation
from rlcore.kernels.passes import Passes


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """cuBLAS adds a bf16 product to fp32 numbers itself."""
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


FUSED = Passes(
    norm=norm.norm,
    norm_backward=norm.norm_backward,
    gate=gate.gate,
    gate_backward=gate.gate_backward,
    rotate=rotation.rotate,
    rotate_backward=rotation.rotate_backward,
    logit_sums=logits.logit_sums,
    logit_sums_backward=logits.logit_sums_backward,
    add_product=add_product,
    attend=attention.attend,
    delta_rule=delta_rule.delta_rule,
)
