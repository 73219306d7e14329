"""An estimate of the memory that a forward and backward pass takes, beyond the model's state.

The kernels decide what is kept, so CPUs and GPUs have an estimate each. This is what the two share.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.planning.workload import Microbatches, Workload


@dataclass(frozen=True)
class Activations(ABC):
    model: Architecture
    layout: Layout
    work: Workload
    batches: Microbatches
    itemsize: int
    recompute: bool
    is_adapted: bool  # with LoRA, the model's own weights get no gradient

    @abstractmethod
    def on_stage(self, stage: int) -> float:
        """The most bytes at any moment, on that pipeline rank."""

    def _in_flight(self, stage: int) -> float:
        """A stage begins this many micro-batches before it ends its first; interleaving counts them by chunk."""
        pp, vpp = self.layout.pp, self.layout.vpp
        ahead = pp - stage if vpp == 1 else (2 * (pp - stage) - 1 + (vpp - 1) * pp) / vpp
        return min(ahead, self.batches.count)

    def _layer_counts(self, stage: int) -> tuple[int, int]:
        """The dense layers, and those with experts."""
        layers = self.layout.layers_by_rank[stage]
        sparse = len(layers.intersection(self.model.expert_layers))
        return len(layers) - sparse, sparse

    @cached_property
    def _tokens(self) -> int:
        """Of a micro-batch."""
        return self.batches.pieces * self.work.length(self.batches.samples)

    @cached_property
    def _scored(self) -> int:
        return self.batches.pieces * self.batches.samples * self.work.reply

    @cached_property
    def _residual(self) -> float:
        """The bytes of one token's hidden state."""
        return self.itemsize * self.model.hidden / (self.layout.tp if self.layout.sequence_parallel else 1)

    @cached_property
    def _vocab_rows(self) -> int:
        return self.model.padded_vocab(self.layout.tp) // self.layout.tp

    @cached_property
    def _vocab_gradient(self) -> int:
        """Of the head or the embedding, which is whole before it is added to the fp32 gradient."""
        return 0 if self.is_adapted else self.itemsize * self._vocab_rows * self.model.hidden
