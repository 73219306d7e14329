"""Megatron's split projections around a gated delta net over a forest.

Megatron's own `GatedDeltaNet` starts every sequence from an empty state, so it could not share a prefix.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from rlcore.layers.gated_delta_net.kind import GatedDeltaNet
from rlcore.layers.gated_delta_net.mixing import Mixing
from rlcore.layers.training import Modules, PackStructure, SublayerSpec, column_linear, row_linear

_SPLIT_WEIGHTS = ("conv_weight", "A_log", "dt_bias")


def delta_net_spec(kind: GatedDeltaNet, modules: Modules) -> SublayerSpec:
    return SublayerSpec(modules.norm_before_column, ModuleSpec(ForestDeltaNet, {"kind": kind, "modules": modules}))


class ForestDeltaNet(MegatronModule):
    def __init__(self, config: TransformerConfig, *, kind: GatedDeltaNet, modules: Modules, **_: Any) -> None:
        super().__init__(config)
        self._kind, tp = kind, config.tensor_model_parallel_size
        channels, values = kind.key_heads * sum(kind.convolved), kind.value_heads * kind.value_dim
        self.in_proj = column_linear(modules.column, config, kind.hidden, channels + values + 2 * kind.value_heads)
        self.out_proj = row_linear(modules.row, config, values, kind.hidden)

        def weight(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        self.conv_weight, self.out_norm_weight = weight(channels // tp, 1, kind.taps), weight(kind.value_dim)
        self.A_log, self.dt_bias = weight(kind.value_heads // tp), weight(kind.value_heads // tp)
        for name in _SPLIT_WEIGHTS:
            vars(self.get_parameter(name)).update(tensor_model_parallel=True, partition_dim=0)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackStructure, **_: Any) -> tuple[Tensor, Any]:
        # Each TP rank uses the norm's weight for other heads, so their gradients are summed.
        norm_weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.out_norm_weight.float())
        context, eps = packed_seq_params.context, self.config.layernorm_epsilon
        filters, log_rate, step_bias = map(context.own_rows, (self.conv_weight, self.A_log, self.dt_bias))
        mixing = Mixing(self._kind, filters, log_rate, step_bias, norm_weight, eps)
        projected = mixing.split(context.split_channels(self.in_proj(hidden_states)[0]))
        mixed = context.split_tokens(mixing.along_forest(projected, packed_seq_params.forest)[0])
        output, bias = self.out_proj(mixed.unsqueeze(1))
        return output, bias

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """Megatron would take all of the module's own weights for replicas."""
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        split, axes = {name: self.get_parameter(name) for name in _SPLIT_WEIGHTS}, dict.fromkeys(_SPLIT_WEIGHTS, 0)
        groups = {"tp_group": self.out_proj.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return entries | make_sharded_tensors_for_checkpoint(split, prefix, axes, sharded_offsets, **groups)
