"""The sizes at which a model runs each pass on one rank. They are plain data, which any process may import."""

from typing import Literal, NamedTuple

Activation = Literal["silu", "gelu_tanh"]


class Norming(NamedTuple):
    """The settings of an RMSNorm."""

    eps: float
    offset: float = 0.0  # is added to the weight; Gemma stores its weights minus 1


class Scoring(NamedTuple):
    """The settings of softmax attention."""

    scale: float
    window: int | None = None

    def context(self, keys: int) -> int:
        """How many of the keys before it a query can see."""
        return min(keys, self.window or keys)


class Norm(NamedTuple):
    width: int


class Gate(NamedTuple):
    ffn: int
    activation: Activation


class Rotation(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    has_norms: bool


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    has_window: bool


class Logits(NamedTuple):
    """Its kernels are the same at every size."""

    columns: int = 9216


class Product(NamedTuple):
    """So are these."""

    rows: int = 96


Case = Norm | Gate | Rotation | Attention | Logits | Product
