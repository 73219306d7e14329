"""All that a rank needs to become a worker. Importing this does not import Megatron."""

from dataclasses import dataclass

import torch

from rlcore.config.schema import Recipe
from rlcore.core.layout import Layout
from rlcore.core.workers import Worker
from rlcore.families.pretrained import Pretrained


@dataclass(frozen=True)
class WorkerSetup:
    recipe: Recipe
    source: Pretrained
    layout: Layout
    dtype: torch.dtype

    def __call__(self, device: torch.device) -> Worker:
        from rlcore.workers.rank import RankWorker

        return RankWorker(self.recipe, self.source, self.layout, self.dtype, device)
