"""What some models do to the output of their head."""

from typing import NamedTuple

from torch import Tensor


class LogitScaling(NamedTuple):
    """An output x becomes the logit `scale * x`, or with a soft cap `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.cap:
            return (outputs * (self.scale / self.cap)).tanh() * self.cap
        return outputs if self.scale == 1 else outputs * self.scale
