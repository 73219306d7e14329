"""All that a rank needs to become a worker. Importing this imports neither Megatron nor vLLM."""

import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from rlcore.compat.glibc import keep_freed_memory
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.layout import Layout, Placement
from rlcore.core.workers import Worker
from rlcore.families.pretrained import Pretrained

_LAG_SECONDS = 10  # a network file system may show a new file late


@dataclass(frozen=True)
class WorkerSetup:
    recipe: Recipe  # resolved: nothing in it is `auto`
    source: Pretrained
    placement: Placement
    longest_sequence: int  # of a prompt and its reply
    shared_files: dict[str, Path] = field(default_factory=dict)  # by the key of its folder: what every node must see

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @property
    def dtype(self) -> torch.dtype:
        return cast(torch.dtype, getattr(torch, self.recipe.model.dtype))

    def __call__(self, device: torch.device, bridge: Any = None) -> Worker:
        """`bridge` is the group of all ranks, if trainer and engines have a world each."""
        self._check_shared_files()
        kind: Any
        if self.placement.colocated:
            from rlcore.workers.colocated_rank import ColocatedRank as kind
        elif bridge.rank() in self.placement.trainer_ranks:
            from rlcore.workers.trainer_rank import TrainerRank as kind
        else:
            from rlcore.workers.engine_rank import EngineRank as kind
        worker: Worker = kind(self, device, bridge)
        if device.type == "cpu":
            keep_freed_memory()
        return worker

    def _check_shared_files(self) -> None:
        deadline = time.monotonic() + _LAG_SECONDS
        for key, file in self.shared_files.items():
            while not file.exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{key}: the node {socket.gethostname()} does not see {file.parent}; "
                        "put that folder on a file system that all nodes share"
                    )
                time.sleep(0.5)
