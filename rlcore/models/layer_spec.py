"""Which modules make up a layer."""

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from rlcore.compat.megatron_model import mlp_spec, moe_spec
from rlcore.families.architecture import Architecture
from rlcore.models.attention import SharedPromptAttention
from rlcore.models.layers import GeGLU, RMSNorm, SwiGLU
from rlcore.models.linear import ColumnLinear, NormedRowLinear, RowLinear
from rlcore.models.router import Router


def layer_spec(model: Architecture, layer: int) -> ModuleSpec:
    row, qk_norm = NormedRowLinear if model.output_norms else RowLinear, RMSNorm if model.qk_norm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear, core_attention=IdentityOp, linear_proj=row, q_layernorm=qk_norm, k_layernorm=qk_norm
    )
    activation = {"silu": SwiGLU, "gelu_tanh": GeGLU}[model.activation]
    mlp = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=row, activation_func=activation)
    parts = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(
            SharedPromptAttention, {"attn_mask_type": AttnMaskType.causal, "model": model}, attention
        ),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=moe_spec(mlp, Router) if layer in model.expert_layers else mlp_spec(mlp),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={
            "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
        },
    )
    return ModuleSpec(TransformerLayer, submodules=parts)
