"""The activations on CPUs, for a rehearsal's or a test's small models."""

from functools import cached_property

from rlcore.core.tiles import CHUNK_LOGITS, KEPT_CONTEXT, KEPT_LOGITS, TILE_SCORES
from rlcore.planning.activations import Activations


class CpuActivations(Activations):
    def on_stage(self, stage: int) -> float:
        dense, sparse = self._layer_counts(stage)
        one = [self._dense_layer] * (dense > 0) + [self._expert_layer] * (sparse > 0)
        whole = dense * self._dense_layer + sparse * self._expert_layer
        kept = (dense + sparse) * self._residual if self.recompute else whole
        in_a_layer = max(one) * (0.5 + self.recompute) * self._tokens + self._tile
        return self._in_flight(stage) * kept * self._tokens + max(in_a_layer, self._at_the_ends(stage))

    @cached_property
    def _attention(self) -> float:
        """Bytes per token, like the next two. Each norm keeps its input, and the linear layer after it the output."""
        model, context = self.model, self.work.length(1)
        query, key = model.heads * model.head_dim, model.kv_heads * model.head_dim
        values = 2 * query + 2 * key + (query + 2 * key) * model.qk_norm
        if context <= KEPT_CONTEXT:
            values += model.heads * (context + self.work.reply)
        return (4 + 2 * model.output_norms) * self._residual + self.itemsize * values / self.layout.tp

    @cached_property
    def _dense_layer(self) -> float:
        return self._attention + self.itemsize * 3 * self.model.ffn / self.layout.tp

    @cached_property
    def _expert_layer(self) -> float:
        if not (experts := self.model.experts):
            return 0
        # With an even load, a rank's experts get as many tokens as it sends, times their own TP.
        routed = self.itemsize * (2 * self.model.hidden * self.layout.expert_tp + 5 * experts.ffn)
        return (
            self._attention
            + (experts.per_token * routed + 4 * (self.model.hidden + 3 * experts.count)) / self.layout.tp
        )

    @cached_property
    def _tile(self) -> float:
        if self.work.length(1) <= KEPT_CONTEXT:
            return 0
        scores = self.model.heads / self.layout.tp * self.batches.samples * self.work.reply * self.work.length(1)
        return 5 * self.itemsize * min(TILE_SCORES, scores)

    def _at_the_ends(self, stage: int) -> float:
        """Chunks of logits, and a whole gradient of the head or the embedding."""
        if stage < self.layout.pp - 1 or self.model.scalar:
            return 0 if stage else self._vocab_gradient
        count = self._scored * self._vocab_rows
        logits = 3 * 4 * min(CHUNK_LOGITS["cpu"], count) + 4 * count * (count <= KEPT_LOGITS["cpu"])
        return logits + self._vocab_gradient + self._scored * self.model.hidden * (2 * self.itemsize + 4)
