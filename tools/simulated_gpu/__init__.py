"""rlcore's CUDA branch without a GPU. See docs/simulated-gpus.md.

Importing this package must not import PyTorch: `native.start` has to come first.
"""
