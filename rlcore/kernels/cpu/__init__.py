"""The fused passes for CPUs, in C++. They are compiled when the first one runs.

No result depends on which thread does what, so each pass gives the same bits every time.
"""

from rlcore.kernels.cpu import attention, products, rows
from rlcore.kernels.passes import Passes

FUSED = Passes(
    norm=rows.norm,
    norm_backward=rows.norm_backward,
    gate=rows.gate,
    gate_backward=rows.gate_backward,
    rotate=rows.rotate,
    rotate_backward=rows.rotate_backward,
    logit_sums=rows.logit_sums,
    logit_sums_backward=rows.logit_sums_backward,
    add_product=products.add_product,
    attend=attention.attend,
    attend_cached=attention.attend_cached,
    linear=products.linear,
)
