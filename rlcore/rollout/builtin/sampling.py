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


def sample_tokens(
    logits: Tensor, temperatures: Sequence[float], generators: Sequence[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """A token and its log-prob for each row of logits [sequences, vocabulary].

    A temperature of 0 takes the likeliest token, and reports its log-prob at temperature 1.
    """
    sequences, vocab = logits.shape
    side = math.isqrt(vocab - 1) + 1
    scaled = logits.new_empty((sequences, side * side), dtype=torch.float32)
    scaled[:, :vocab], scaled[:, vocab:] = logits, -torch.inf
    if any(temperature not in (0, 1) for temperature in temperatures):
        scaled /= scaled.new_tensor([temperature or 1.0 for temperature in temperatures]).unsqueeze(1)
    likeliest = scaled.argmax(1) if 0 in temperatures else None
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
    return tokens.tolist(), (weights[rows, tokens] / masses.sum(1)).log().tolist()
