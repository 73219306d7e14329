"""A rank on whose device the trainer and the engine take turns. Weights pass within the process."""

from typing import Any

import torch

from rlcore.trainer.offload import Offload
from rlcore.workers.engine_rank import EngineRank
from rlcore.workers.setup import WorkerSetup
from rlcore.workers.trainer_rank import TrainerRank


class ColocatedRank(TrainerRank, EngineRank):
    """In this order of bases the engine is built first, so vLLM sizes its cache on an empty device."""

    def __init__(self, setup: WorkerSetup, device: torch.device, bridge: Any) -> None:
        super().__init__(setup, device, bridge)
        self._offload = Offload()

    def sync_weights(self, version: int) -> None:
        self._take_device()
        offloads = self._setup.recipe.train.offload
        if offloads:  # first, to make room for the engine's weights
            self._offload.move(self._optimizer.gradient_buffers(), keep_values=False)
            self._offload.move(self._optimizer.state())
        self._load(self._manager.stream(self._shards.view), version)
        if offloads:
            self._offload.move(weight for model in self.models.values() for weight in model.parameters())

    def _take_device(self) -> None:
        self._engine.sleep()
        self._offload.restore()
