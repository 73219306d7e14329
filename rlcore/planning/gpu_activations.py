"""The activations on a GPU with PyTorch's kernels. tests/simulated_gpu holds this to the real trainer's allocations.

Memory peaks at one of three moments: in the head, in the backward pass of the last layer, or when the embedding's
gradient is made. Sizes are in bytes for one micro-batch, unless they say otherwise.
"""

from functools import cached_property
from typing import NamedTuple

from rlcore.core.tiles import CHUNK_LOGITS
from rlcore.planning.activations import Activations


class _Part(NamedTuple):
    kept: float  # from the forward pass until the backward pass
    working: float  # on top of that, while the part runs


class GpuActivations(Activations):
    def on_stage(self, stage: int) -> float:
        model, layout, hidden_states = self.model, self.layout, self._tokens * self._residual
        is_first, is_last = stage == 0, stage == layout.pp - 1
        counts = zip(self._layer_counts(stage), (self._dense_mlp, self._experts), strict=True)
        layers = [(count, self._layer(mlp)) for count, mlp in counts if count]
        kept = sum(count * (hidden_states if self.recompute else layer.kept) for count, layer in layers)
        rope_tables = self._tokens * 2 * model.head_dim * self.itemsize * len({each.rope for each in model.attention})
        kept += layout.vpp * (hidden_states + rope_tables)  # a stage's output waits for its gradient
        # Megatron keeps one buffer for gathering the hidden states of all TP ranks.
        held = self._in_flight(stage) * kept + layout.tp * hidden_states * layout.sequence_parallel
        # Autograd holds a tied head's gradient until the embedding's joins it.
        tied = self._vocab_gradient * (is_first and is_last and model.tied and not model.scalar)
        in_a_layer = max(layer.working + layer.kept * self.recompute for _, layer in layers) + hidden_states + tied
        in_the_embedding = self._vocab_gradient + tied + 2 * hidden_states - kept / layout.vpp
        return held + max(in_a_layer, self._head * is_last, in_the_embedding * is_first)

    def _layer(self, mlp: _Part) -> _Part:
        """Each norm keeps its input, and the linear layer after it the output."""
        norms = self._norm_input * (2 + 2 * self.model.output_norms) + 2
        kept = norms * self._tokens * self._residual + self._attention.kept + mlp.kept
        return _Part(kept, max(mlp.working, self._attention.working - mlp.kept))

    @cached_property
    def _norm_input(self) -> float:
        """The size of what a norm keeps, relative to its input. Gemma's norms work on an fp32 copy."""
        return 4 / self.itemsize if self.model.zero_centered_norms else 1

    @cached_property
    def _attention(self) -> _Part:
        model, batches, tokens = self.model, self.batches, self._tokens
        query, key = (
            self.itemsize * heads * model.head_dim / self.layout.tp for heads in (model.heads, model.kv_heads)
        )
        is_shared, is_flash = batches.samples > 1, self.itemsize == 2
        norms_views = model.qk_norm and self._norm_input == 1
        kept = 2 * query + key + key * (not (is_shared and is_flash))  # the kernel's inputs and output
        if norms_views or (is_shared and is_flash):  # a view of the keys or values keeps the whole projection
            kept += query + 2 * key
        if model.qk_norm:  # with several KV heads on a rank, the queries are copied out of that projection
            kept += query * (model.kv_heads > self.layout.tp) if norms_views else self._norm_input * (query + key)
        # Each reply gets a copy of its prompt's keys and values, and the copies have gradients.
        copies = batches.samples * self.work.length(1) * is_shared
        if is_flash:
            return _Part(tokens * kept, batches.pieces * copies * 4 * key + tokens * 2 * query)
        # The fp32 kernel takes one group at a time, and wants keys and values for every query head.
        return _Part(tokens * (kept + query + 2 * query * (not is_shared)), copies * 4 * query + tokens * 2 * query)

    @cached_property
    def _dense_mlp(self) -> _Part:
        width = self.itemsize * self.model.ffn / self.layout.tp
        weight_gradient = 0 if self.is_adapted else 2 * width * self.model.hidden
        inner = self._tokens * width
        return _Part(3 * inner, max(3 * inner, weight_gradient - inner + self._tokens * self._residual))

    @cached_property
    def _experts(self) -> _Part:
        model, layout = self.model, self.layout
        if not (experts := model.experts):
            return _Part(0, 0)
        # With an even load, a rank's experts get as many tokens as it sends, times their own TP.
        rows = self._tokens / layout.tp * experts.per_token * layout.expert_tp
        width = self.itemsize * experts.ffn / layout.expert_tp
        inputs, inner = rows * self.itemsize * model.hidden, rows * width
        router = self._tokens / layout.tp * ((4 - self.itemsize) * model.hidden + 6 * experts.count)
        stacked = experts.count / layout.ep * width * model.hidden  # a copy of one matrix of each of the rank's experts
        return _Part(inputs + 4 * inner + router, max(3 * inputs + stacked, inputs + 2 * stacked))

    @cached_property
    def _head(self) -> float:
        """Logits exist for a chunk of the vocabulary at a time, and one chunk lives until the next has been made."""
        model, scored, rows = self.model, self._scored, self._vocab_rows
        if model.scalar:
            return 2 * self._tokens * self._residual * 4 / self.itemsize
        width = min(rows, max(256, CHUNK_LOGITS["cuda"] // scored // 256 * 256))
        first, second = scored * width, scored * min(width, rows - width)
        narrow = self.itemsize * (self.itemsize < 4)  # a bf16 copy of fp32 logits, or of their gradient
        forward = 8 * first + (4 + narrow) * second
        backward = (4 + narrow) * (first + second) + self._vocab_gradient + 4 * scored * model.hidden
        return max(forward, backward) + self.itemsize * scored * model.hidden
