"""What a rank needs of its engine, beyond what the controller does."""

from typing import Protocol

from rlcore.core.engine import Engine
from rlcore.weights.streams import WeightStream


class HostedEngine(Engine, Protocol):
    def sleep(self) -> None:
        """Give up the weights and the cache until the next load. Unfinished requests are then prefilled again."""

    def load_weights(self, stream: WeightStream, version: int) -> None:
        """Nothing computed with older weights survives. The cache takes its memory only at the next poll."""

    def peak_gpu_memory(self) -> int:
        """The most bytes that the whole process has had in use on its GPU, the trainer's included."""

    def close(self) -> None:
        """Give up all memory and process groups for good, so that the process can build another engine."""
