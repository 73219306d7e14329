"""Megatron-Core's own GPTModel for the tiny Llama. Of rlcore it uses only the adapter that lets it run on CPUs."""

import importlib
import multiprocessing
from unittest.mock import patch

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from rlcore.compat.megatron import destroy_megatron_groups
from rlcore.compat.megatron_cpu import redirect_cuda_to_cpu, tensors_pass_for_cuda

CPU = torch.device("cpu")


def load(checkpoint, hf, tp):
    """`hf` is transformers' config."""
    redirect_cuda_to_cpu()
    destroy_megatron_groups()
    parallel_state.initialize_model_parallel(tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=hf.head_dim,
        ffn_hidden_size=hf.intermediate_size,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=hf.mlp_bias,
        tensor_model_parallel_size=tp,
        use_cpu_initialization=True,
    )
    with tensors_pass_for_cuda(CPU):
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(normalization="RMSNorm"),
            vocab_size=-(-hf.vocab_size // tp) * tp,
            max_sequence_length=hf.max_position_embeddings,
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=hf.rope_parameters["rope_theta"],
            parallel_output=False,
        )
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(checkpoint)))
    return model.eval()


@torch.no_grad()
def logits(checkpoint, hf, tp, ids):
    future = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool).triu(1)
    model = load(checkpoint, hf, tp)
    # Newer versions ask for a CUDA device by name, to keep their RoPE tables on.
    with patch.object(rotary_pos_embedding.torch, "device", lambda *_: CPU, create=True):
        everything = model(torch.tensor([ids]), torch.arange(len(ids))[None], future)
    return everything[0, :, : hf.vocab_size].numpy()


def save_again(checkpoint, hf, tp, folder):
    """The writer starts processes and leaves one running, so the pool must not be used again."""
    importlib.import_module("megatron.core.dist_checkpointing.strategies.torch")  # for the CPU adapter to cover it
    dist_checkpointing.save(load(checkpoint, hf, tp).sharded_state_dict(), str(folder))
    for child in multiprocessing.active_children():
        child.kill()
