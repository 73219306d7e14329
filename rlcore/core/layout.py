"""How a model is spread over ranks. Plain data: no process group is needed."""

from dataclasses import dataclass
from typing import NamedTuple


class Coordinates(NamedTuple):
    tp: int
    pp: int
    dp: int


@dataclass(frozen=True)
class Layout:
    tp: int
    dp: int
    stage_layers: tuple[int, ...]  # the number of layers on each pipeline stage
    sequence_parallel: bool = False

    @property
    def pp(self) -> int:
        return len(self.stage_layers)

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    def coordinates(self, rank: int) -> Coordinates:
        """Megatron's order of ranks: TP varies fastest, then DP, then PP."""
        return Coordinates(tp=rank % self.tp, dp=rank // self.tp % self.dp, pp=rank // (self.tp * self.dp))

    def rank(self, at: Coordinates) -> int:
        return (at.pp * self.dp + at.dp) * self.tp + at.tp

    def layers(self, stage: int) -> range:
        """The global numbers of a stage's layers."""
        start = sum(self.stage_layers[:stage])
        return range(start, start + self.stage_layers[stage])
