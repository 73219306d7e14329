"""The head of a critic or a reward model."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from rlcore.families.tensors import VALUE_HEAD


class ValueHead(MegatronModule):
    """Every TP rank has all of it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.empty(1, config.hidden_size, dtype=config.params_dtype))
        # Each TP rank then sees other tokens, and the mark makes Megatron sum their gradients.
        vars(self.weight).update(sequence_parallel=config.sequence_parallel)

    def forward(self, hidden: Tensor) -> Tensor:
        """From [this rank's tokens, 1, hidden] to fp32 [tokens]: bf16 would round away small differences of values."""
        values = hidden.squeeze(1).float() @ self.weight.squeeze(0).float()
        if self.config.sequence_parallel:
            # Every rank computes the same loss from the result, so its gradient must be split, not summed.
            values = tensor_parallel.gather_from_sequence_parallel_region(values, tensor_parallel_output_grad=False)
        return values

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        """Under the output layer's key, a checkpoint would fill it with the first row of a language model's head."""
        entries = super().sharded_state_dict(prefix, *args, **kwargs)
        entries[f"{prefix}weight"].key = prefix.removesuffix("output_layer.") + VALUE_HEAD
        return entries
