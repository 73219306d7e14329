"""The passes over activations that lie between a model's matrix products.

Each pass has a plain form in PyTorch, which defines it and runs anywhere, and fused forms that touch memory once.

    plain.py, plain_*.py            the plain forms
    cpu/                            the fused forms for CPUs, in C++
    gpu/                            the fused forms for GPUs, in Triton
    passes.py                       the forms that this process uses
    cases.py, checks.py, fusing.py  a fused form is used only after it has matched the plain one, at the model's sizes
"""
