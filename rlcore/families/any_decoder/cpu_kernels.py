"""Keeping transformers' recurrent layers off GPU kernels when they run on the CPU.

Where flash-linear-attention, causal-conv1d or mamba-ssm is installed, transformers calls it whatever a tensor's device.
Its only switch back to plain PyTorch is the one that it has for `torch.export`.
"""

from contextlib import AbstractContextManager
from unittest.mock import patch


def plain_recurrent_layers() -> AbstractContextManager[object]:
    return patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True)


def keep_recurrent_layers_plain() -> None:
    """For good, in a rank that has no GPU."""
    from transformers.integrations import hub_kernels

    vars(hub_kernels).update(is_torchdynamo_exporting=lambda: True)
