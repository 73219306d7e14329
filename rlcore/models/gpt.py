"""Megatron-Core's `GPTModel`, built for an architecture and a layout."""

import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from rlcore.compat.megatron_cpu import tensors_pass_for_cuda
from rlcore.compat.megatron_model import mark_split_weights, mlp_spec
from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.models.attention import SharedPromptAttention
from rlcore.models.layers import RMSNorm, SwiGLU
from rlcore.models.logprobs import VocabShard, logprobs_and_entropy
from rlcore.models.value_head import ValueHead


class PackedGPT(GPTModel):
    """Its forward pass ends at the hidden states, so that only scored positions get logits."""

    output_layer: Any

    def _postprocess(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states

    def score(
        self, hidden: Tensor, positions: Tensor, targets: Tensor, usable_vocab: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """On the last stage: the log-probs of `targets` [scored], and the entropy, at `positions` [scored].

        A model with a value head gives its values there, and no entropy.
        """
        if isinstance(self.output_layer, ValueHead):
            values = self.output_layer(hidden).index_select(0, positions)
            return values, torch.zeros_like(values)
        # Each branch sums the gradient over TP in its backward pass.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        shard = VocabShard(self.tp_group.rank() * len(weight), usable_vocab, temperature, self.tp_group)
        return logprobs_and_entropy(hidden.squeeze(1).index_select(0, positions), weight, targets, shard)


def build_gpt(
    model: Architecture, layout: Layout, stage: int, dtype: torch.dtype, device: torch.device, recompute: bool = False
) -> PackedGPT:
    """This rank's part of the model. Its weights are not initialised."""
    with tensors_pass_for_cuda(device):
        gpt = PackedGPT(
            _transformer_config(model, layout, dtype, device, recompute),
            TransformerBlockSubmodules(layer_specs=[_layer_spec()] * layout.stage_layers[stage], layer_norm=RMSNorm),
            vocab_size=model.padded_vocab(layout.tp),
            max_sequence_length=model.context,
            pre_process=stage == 0,
            post_process=stage == layout.pp - 1,
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="none",  # the attention applies RoPE, from the pack's own positions
        )
    if model.scalar and gpt.post_process:
        gpt.output_layer = ValueHead(gpt.config)
    if stage == 0 and model.padding_id is not None:
        gpt.embedding.register_forward_hook(functools.partial(_detach_padding, model.padding_id), with_kwargs=True)
    mark_split_weights(gpt)
    gpt.to(device)
    return gpt


def _detach_padding(padding_id: int, embedding: Any, _: Any, inputs: dict[str, Tensor], output: Tensor) -> Tensor:
    is_padding = inputs["input_ids"].view(-1, 1, 1) == padding_id
    if embedding.config.sequence_parallel:
        is_padding = is_padding.chunk(embedding.tp_group.size())[embedding.tp_group.rank()]
    return torch.where(is_padding, output.detach(), output)


def _layer_spec() -> ModuleSpec:
    column, row = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    attention = SelfAttentionSubmodules(linear_qkv=column, core_attention=IdentityOp, linear_proj=row)
    layer = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(SharedPromptAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=mlp_spec(MLPSubmodules(linear_fc1=column, linear_fc2=row, activation_func=SwiGLU)),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={
            "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
        },
    )
    return ModuleSpec(TransformerLayer, submodules=layer)


def _transformer_config(
    model: Architecture, layout: Layout, dtype: torch.dtype, device: torch.device, recompute: bool
) -> TransformerConfig:
    stages = [["decoder"] * count for count in layout.stage_layers]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        ffn_hidden_size=model.ffn,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_te_activation_func=True,  # despite its name: take the activation from the layer spec
        add_bias_linear=model.mlp_bias,
        add_qkv_bias=model.attention_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        pipeline_model_parallel_layout=stages if layout.pp > 1 else None,
        sequence_parallel=layout.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=device.type == "cpu",
        perform_initialization=False,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths demand it, even of a dense model
        batch_p2p_comm=False,
        deterministic_mode=torch.are_deterministic_algorithms_enabled(),
        calculate_per_token_loss=True,  # gradients are summed over micro-batches and DP ranks, never averaged
        recompute_granularity="full" if recompute else None,
        recompute_method="uniform" if recompute else None,
        recompute_num_layers=1 if recompute else None,
    )
