"""Megatron-Core's `GPTModel`, built for an architecture and a layout."""

import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from rlcore.compat.megatron_cpu import tensors_pass_for_cuda
from rlcore.compat.megatron_model import drop_routing_after_forward, mark_expert_weights, mark_split_weights
from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.families.lora import Lora
from rlcore.models.adapters import add_adapters
from rlcore.models.layer_spec import layer_spec
from rlcore.models.layers import RMSNorm
from rlcore.models.logprobs import VocabShard, logprobs_and_entropy
from rlcore.models.megatron_config import kernels_of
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


def build_chunks(
    model: Architecture,
    lora: Lora | None,
    config: TransformerConfig,
    layout: Layout,
    pp_rank: int,
    device: torch.device,
) -> torch.nn.ModuleList:
    """A `PackedGPT` for each of this rank's pipeline stages. Their weights are not initialised."""
    chunks = torch.nn.ModuleList()
    is_fused = kernels_of(config) == "transformer_engine" and not lora  # an adapter needs the norm's output
    for number, layers in enumerate(layout.chunks(pp_rank)):
        specs = [layer_spec(model, layer, transformer_engine=is_fused) for layer in layers]
        with tensors_pass_for_cuda(device):
            gpt = PackedGPT(
                config,
                TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm),
                vocab_size=model.padded_vocab(layout.tp),
                max_sequence_length=model.context,
                pre_process=layers.start == 0,
                post_process=layers.stop == model.layers,
                share_embeddings_and_output_weights=model.tied,
                position_embedding_type="none",  # the attention applies RoPE, from the pack's own positions
                vp_stage=number if layout.vpp > 1 else None,
                pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            )
        _complete(gpt, model)
        if lora:
            add_adapters(gpt, lora)
        chunks.append(gpt)
    mark_split_weights(chunks)
    mark_expert_weights(chunks)
    drop_routing_after_forward(chunks)
    return chunks.to(device)


def _complete(gpt: PackedGPT, model: Architecture) -> None:
    """Add what a layer spec cannot say."""
    if model.scalar and gpt.post_process:
        gpt.output_layer = ValueHead(gpt.config)
    if gpt.pre_process and model.padding_id is not None:
        gpt.embedding.register_forward_hook(functools.partial(_detach_padding, model.padding_id), with_kwargs=True)
    if gpt.pre_process and model.embedding_scale != 1:
        scale = torch.tensor(model.embedding_scale, dtype=gpt.config.params_dtype).item()  # rounded, as in transformers
        gpt.embedding.register_forward_hook(lambda *call: call[2] * scale)
    for layer in gpt.decoder.layers:
        if layer.layer_number - 1 in model.expert_layers:
            layer.mlp.router.watch(layer)


def _detach_padding(padding_id: int, embedding: Any, _: Any, inputs: dict[str, Tensor], output: Tensor) -> Tensor:
    is_padding = inputs["input_ids"].view(-1, 1, 1) == padding_id
    if embedding.config.sequence_parallel:
        is_padding = is_padding.chunk(embedding.tp_group.size())[embedding.tp_group.rank()]
    return torch.where(is_padding, output.detach(), output)
