"""Setting Megatron up for an architecture and a layout: its config and its process groups."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from rlcore.compat.megatron import destroy_megatron_groups, replace_gradient_kernel
from rlcore.compat.megatron_cpu import redirect_cuda_to_cpu, replace_linear_product
from rlcore.core.errors import UserError
from rlcore.core.layout import Coordinates, Layout, Recomputation
from rlcore.core.workers import COLLECTIVE_TIMEOUT
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import layers_differ
from rlcore.kernels.passes import passes_for

_RECOMPUTE: dict[Recomputation, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": []},  # the layers choose, not Megatron
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


@dataclass(frozen=True)
class Training:
    """The settings that only a trained model has."""

    recomputation: Recomputation = "none"
    load_balancing_coef: float = 0.0
    overlap: bool = False  # of the DP collectives with the passes


def transformer_config(
    model: Architecture, layout: Layout, dtype: torch.dtype, device: torch.device, training: Training
) -> TransformerConfig:
    config = TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        layernorm_zero_centered_gamma=model.zero_centered_norms,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_te_activation_func=True,  # despite its name: take the activation from the layer spec
        hetereogenous_dist_checkpoint=layers_differ(model),  # Megatron's spelling
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        context_parallel_size=layout.cp,
        sequence_parallel=layout.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=device.type == "cpu",
        perform_initialization=False,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths demand it, even of a dense model
        deterministic_mode=torch.are_deterministic_algorithms_enabled(),
        calculate_per_token_loss=True,  # gradients are summed over micro-batches and DP ranks, never averaged
        **_pipeline(layout),
        **_layer_settings(model),
        **_expert_parallelism(model, layout, training),
        **_RECOMPUTE[training.recomputation],
    )
    vars(config)["shard_parameters"] = layout.shard_parameters
    return config


def shards_parameters(config: TransformerConfig) -> bool:
    return bool(vars(config).get("shard_parameters"))


def use_kernels(config: TransformerConfig, kernels: str, *, fuses_gradients: bool) -> None:
    """Records the library of kernels in the config, where the layers find it.

    With `fuses_gradients`, a linear layer's product adds the weight's gradient straight to the fp32 buffer.
    """
    vars(config)["kernels"] = kernels
    config.gradient_accumulation_fusion = fuses_gradients
    replace_gradient_kernel(lambda inputs, grad, total: passes_for(total).add_product(total, grad.T, inputs))


def kernels_of(config: TransformerConfig) -> str:
    return str(vars(config).get("kernels", "pytorch"))


def _pipeline(layout: Layout) -> dict[str, Any]:
    stages = [["decoder"] * count for count in layout.stage_layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return {
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "pipeline_model_parallel_layout": stages if layout.pp > 1 else None,
        "batch_p2p_comm": False,
        "overlap_p2p_comm": layout.vpp > 1,  # without it, interleaved packs of variable length deadlock
    }


def _layer_settings(model: Architecture) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for sublayer in model.sublayers:
        for name, value in sublayer.megatron_settings().items():
            if settings.setdefault(name, value) != value:
                raise UserError(f"Megatron has one {name} for all layers, but they need {settings[name]} and {value}")
    return {"ffn_hidden_size": model.ffn, "add_bias_linear": False} | settings


def _expert_parallelism(model: Architecture, layout: Layout, training: Training) -> dict[str, Any]:
    if not model.expert_layers:
        return {}
    pattern = [int(layer in model.expert_layers) for layer in range(model.layers)]
    return {
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_aux_loss_coeff": training.load_balancing_coef,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.expert_tp,
    }


def initialize_megatron(layout: Layout, device: torch.device) -> Coordinates:
    """Makes Megatron's process groups, in place of those of any earlier layout. Every rank calls this."""
    if device.type == "cpu":
        redirect_cuda_to_cpu()
        replace_linear_product(lambda hidden, weight: passes_for(hidden).linear(hidden, weight))
    destroy_megatron_groups()
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.expert_tp,
        distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds()) // 60,
    )
    # Nothing in training is random, but sequence parallelism and recompute fork Megatron's generators anyway.
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    at = Coordinates(
        tp=parallel_state.get_tensor_model_parallel_rank(),
        pp=parallel_state.get_pipeline_model_parallel_rank(),
        dp=parallel_state.get_data_parallel_rank(),
        cp=parallel_state.get_context_parallel_rank(),
    )
    assert at == layout.coordinates(torch.distributed.get_rank()), "Megatron orders its ranks in another way"
    experts = parallel_state.get_expert_tensor_parallel_rank(), parallel_state.get_expert_model_parallel_rank()
    assert experts == layout.expert_coordinates(at), "Megatron orders its experts' ranks in another way"
    return at
