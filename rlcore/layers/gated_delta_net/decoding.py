"""A gated delta net in the built-in engine. It caches no tokens, but one state for each prompt and each reply."""

import numpy as np
import torch
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.kernels.plain_delta_rule import delta_step
from rlcore.layers.decoding import Decode, Prefill, Weights
from rlcore.layers.gated_delta_net.kind import CONVOLUTION, GATED_NORM, IN, LOG_RATE, OUT, STEP_BIAS, GatedDeltaNet
from rlcore.layers.gated_delta_net.mixing import Mixing, Projected, plan_recurrence


class DeltaNetDecoder:
    def __init__(self, kind: GatedDeltaNet, weights: Weights) -> None:
        self._kind, self._layer, self._in, self._out = kind, weights.layer, weights.linear(IN), weights.linear(OUT)
        filters, log_rate, step_bias, norm = map(weights.take, (CONVOLUTION, LOG_RATE, STEP_BIAS, GATED_NORM))
        self._mixing = Mixing(kind, filters.float(), log_rate, step_bias, norm.float(), weights.norming.eps)

    def __call__(self, hidden: Tensor, step: Prefill | Decode) -> Tensor:
        projected = self._mixing.split(self._in(hidden))
        return self._out(self._prefill(projected, step) if isinstance(step, Prefill) else self._decode(projected, step))

    def _prefill(self, projected: Projected, step: Prefill) -> Tensor:
        forest, device, tokens = step.forest, step.positions.device, projected.unconvolved
        output, last_states = self._mixing.along_forest(projected, forest)
        ends = [forest.segments[segment].tokens[-1] for segment in forest.last_segments]
        segments, last_tokens = on_device(np.array([forest.last_segments, ends]), device)
        ancestors = plan_recurrence(forest, self._kind.taps, device).ancestors
        latest = torch.cat([last_tokens[None], ancestors.index_select(1, last_tokens)])[:-1]
        states, history = self._parts(step.prompts[self._layer].states[step.rows.start : step.rows.stop])
        states.copy_(last_states.index_select(0, segments))
        history.copy_(torch.cat([tokens, torch.zeros_like(tokens[:1])])[latest.T])
        return output

    def _decode(self, projected: Projected, step: Decode) -> Tensor:
        rows, mixing = step.replies[self._layer].states[: len(step.reply_lengths)], self._mixing
        if 0 in step.reply_lengths:
            replies, prompts = step.cached("new replies", lambda: _new_replies(step))
            rows.index_copy_(0, replies, step.prompts[self._layer].states.index_select(0, prompts))
        states, history = self._parts(rows)
        output = delta_step(mixing.inputs(projected, history.unbind(1)), states)
        history.copy_(torch.cat([projected.unconvolved.unsqueeze(1), history], 1)[:, :-1])
        return mixing.gated_norm(output, projected.gate)

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the delta rule's states, and of the convolution's inputs from the latest token back."""
        kind = self._kind
        size = kind.value_heads * kind.key_dim * kind.value_dim
        return (
            rows[:, :size].unflatten(1, (kind.value_heads, kind.key_dim, kind.value_dim)),
            rows[:, size:].unflatten(1, (kind.taps - 1, kind.key_heads, sum(kind.convolved))),
        )


def _new_replies(step: Decode) -> Tensor:
    """Their rows, and those of their prompts."""
    replies = np.flatnonzero(np.equal(step.reply_lengths, 0))
    return on_device(np.stack([replies, np.take(step.prompt_rows, replies)]), step.positions.device)
