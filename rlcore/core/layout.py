"""How a model is spread over ranks. Plain data: no process group is needed."""

import math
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


@dataclass(frozen=True)
class Placement:
    """Which ranks of a job train and which generate. Separate engines come after the trainer's ranks."""

    layout: Layout
    engine_tp: int
    replicas: int
    colocated: bool

    @property
    def trainer_ranks(self) -> range:
        return range(self.layout.world_size)

    @property
    def engine_ranks(self) -> range:
        start = 0 if self.colocated else self.layout.world_size
        return range(start, start + self.replicas * self.engine_tp)

    @property
    def size(self) -> int:
        return self.engine_ranks.stop

    @property
    def worlds(self) -> list[range]:
        """The ranks of each default process group. Megatron and vLLM each take all of theirs."""
        return [self.trainer_ranks] if self.colocated else [self.trainer_ranks, self.engine_ranks]

    @property
    def blocks(self) -> list[int]:
        """The sizes of the runs of ranks that must share a node, so that no TP group spans two."""
        if self.colocated:
            block = math.lcm(self.layout.tp, self.engine_tp)
            return [block] * (self.size // block)
        return [self.layout.tp] * (self.layout.pp * self.layout.dp) + [self.engine_tp] * self.replicas
