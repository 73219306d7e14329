"""Drawing tokens from each sample's own random stream.

A draw is an exponential race: first among blocks of the vocabulary, then within the winning block. That is exact
and needs 2 * sqrt(vocabulary) random numbers. Unlike a search in the cumulative sum, it changes under rounding
only when two runners nearly tie, so different layouts draw the same tokens.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlcore.core.engine import Sampling
from rlcore.engines.generation import DrawnToken


def sample_tokens(
    logits: Tensor, samplings: Sequence[Sampling], generators: Sequence[np.random.Generator]
) -> list[DrawnToken]:
    """A token for each row of logits [sequences, vocabulary].

    A temperature of 0 takes the likeliest token, and reports its log-prob at temperature 1.
    """
    (sequences, vocab), temperatures = logits.shape, [sampling.temperature for sampling in samplings]
    side = math.isqrt(vocab - 1) + 1
    scaled = logits.new_empty((sequences, side * side), dtype=torch.float32)
    scaled[:, :vocab], scaled[:, vocab:] = logits, -torch.inf
    if any(temperature not in (0, 1) for temperature in temperatures):
        scaled /= scaled.new_tensor([temperature or 1.0 for temperature in temperatures]).unsqueeze(1)
    likeliest = scaled.argmax(1) if 0 in temperatures else None
    supports: dict[int, list[int]] = {}
    for top_k, top_p in {(sampling.top_k, sampling.top_p) for sampling in samplings} - {(0, 1.0)}:
        own = [row for row, sampling in enumerate(samplings) if (sampling.top_k, sampling.top_p) == (top_k, top_p)]
        best, ids = _likeliest(narrowed := scaled[own], min(top_k or vocab, vocab), top_p)
        scaled[own] = narrowed.fill_(-torch.inf).scatter_(1, ids, best)
        if any(samplings[row].records_support for row in own):
            kept = ids.where(best > -torch.inf, -1).cpu().numpy()
            supports |= {row: members[members >= 0].tolist() for row, members in zip(own, kept, strict=True)}
    weights = scaled.sub_(scaled.amax(1, keepdim=True)).exp_()
    blocks = weights.view(sequences, side, side)
    masses = blocks.sum(2)

    times = torch.from_numpy(np.stack([generator.standard_exponential((2, side)) for generator in generators]))
    times = times.to(logits.device)
    rows = torch.arange(sequences, device=logits.device)
    block = (masses / times[:, 0]).argmax(1)
    tokens = block * side + (blocks[rows, block] / times[:, 1]).argmax(1)
    if likeliest is not None:
        greedy = torch.tensor([temperature == 0 for temperature in temperatures], device=logits.device)
        tokens = torch.where(greedy, likeliest, tokens)
    drawn = zip(tokens.tolist(), (weights[rows, tokens] / masses.sum(1)).log().tolist(), strict=True)
    return [DrawnToken(token, logprob, supports.get(row, ())) for row, (token, logprob) in enumerate(drawn)]


def _likeliest(logits: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """The `top_k` largest logits and their ids. All but the fewest that have `top_p` of their mass become -inf."""
    best, tokens = logits.topk(top_k)
    if top_p < 1:
        chances = best.softmax(1)
        best = best.masked_fill(chances.cumsum(1) - chances >= top_p, -torch.inf)
    return best, tokens
