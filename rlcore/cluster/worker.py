"""All that a rank needs to become a worker. Importing this imports neither Megatron nor vLLM."""

import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from rlcore.compat.process_settings import keep_fewer_kernels, keep_fp32_exact, keep_freed_memory
from rlcore.config.schema import Recipe
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import UserError
from rlcore.core.imports import heavy_imports
from rlcore.core.layout import Layout, Placement
from rlcore.core.roles import Role
from rlcore.core.seat import Seat
from rlcore.core.workers import Worker
from rlcore.formats.pretrained import Pretrained

_LAG_SECONDS = 10  # a network file system may show a new file late


@dataclass(frozen=True)
class WorkerSetup:
    recipe: Recipe  # with its dtype and its engine chosen
    sources: dict[Role, Pretrained]
    placement: Placement
    longest_sequence: int  # of a prompt and its reply
    shared_files: dict[str, Path] = field(default_factory=dict)  # by the key of its folder: what every node must see
    trains: bool = True  # else no model has an optimizer
    working_folder: Path = field(default_factory=Path.cwd)  # the controller's
    code: CodeSnapshot = field(default_factory=CodeSnapshot)

    @property
    def source(self) -> Pretrained:
        return self.sources["policy"]

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @property
    def kernels(self) -> str:
        return self.recipe.model.kernels.replace("auto", "pytorch")

    @property
    def dtype(self) -> torch.dtype:
        return cast(torch.dtype, getattr(torch, self.recipe.model.dtype))

    def __call__(self, seat: Seat) -> Worker:
        self._check_shared_files()
        self.code.use()
        _set_deterministic(self.recipe.train.deterministic)
        trains, generates = seat.rank in self.placement.trainer_ranks, seat.rank in self.placement.engine_ranks
        kind: Any
        with heavy_imports():
            if trains and generates:
                from rlcore.cluster.colocated_rank import ColocatedRank as kind
            elif trains:
                from rlcore.cluster.trainer_rank import TrainerRank as kind
            elif generates:
                from rlcore.cluster.engine_rank import EngineRank as kind
            else:
                from rlcore.cluster.model_rank import ModelRank as kind
        keep_fewer_kernels()
        keep_fp32_exact()  # loading a checkpoint with an adapter already multiplies
        worker: Worker = kind(self, seat)
        keep_fp32_exact()  # again: the engine and the user's loss have been imported, and may have changed it
        if seat.device.type == "cpu":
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


def _set_deterministic(wanted: bool) -> None:
    """Before the first matrix product or collective on a GPU, which is when cuBLAS and NCCL read their settings."""
    if wanted:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("NCCL_ALGO", "Ring")
    if wanted != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler, which is slow
        torch.use_deterministic_algorithms(wanted)
