"""PyTorch's `causal_lower_right(q, k)` allocates an unused [2, q, k] tensor: 7.6 GiB at 32,000 tokens."""

from torch import Tensor
from torch.nn.attention.bias import causal_lower_right


def causal_bias(queries: int, keys: int) -> Tensor:
    """For queries that are the last positions of the keys."""
    bias = causal_lower_right(0, 0)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias
