"""What a launcher tells a rank about itself."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Seat:
    device: "torch.device"
    rank: int = 0  # in the whole job
    bridge: Any = None  # the group of the policy's ranks and the engines', if they have a world each
