"""A rank that trains: its shard of the policy and of the reference."""

from collections import deque
from pathlib import Path
from typing import Any

import torch

from rlcore.algorithms.registry import algorithm_for
from rlcore.core.batch import GradientReport, Share
from rlcore.core.trajectory import TokenValues
from rlcore.core.workers import Role
from rlcore.models.gpt import PackedGPT, build_gpt
from rlcore.models.layer_outputs import layer_outputs
from rlcore.models.parallel import initialize_megatron
from rlcore.trainer.optimizer import Optimizer
from rlcore.trainer.pipeline import Pipeline
from rlcore.trainer.policy import compute_policy_gradients
from rlcore.weights.loader import load_pretrained
from rlcore.weights.local_shards import LocalShards
from rlcore.weights.saver import save_pretrained
from rlcore.weights.streams import whole_tensors
from rlcore.workers.base import Rank
from rlcore.workers.setup import WorkerSetup


class TrainerRank(Rank):
    def __init__(self, setup: WorkerSetup, device: torch.device, bridge: Any) -> None:
        super().__init__(setup, device, bridge)
        recipe, source, layout, dtype = setup.recipe, setup.source, setup.layout, setup.dtype
        at = initialize_megatron(layout, device)
        self._pipeline = Pipeline(source, layout, at, dtype, device, recipe.rollout.temperature)
        self.models: dict[Role, PackedGPT] = {}
        for role in algorithm_for(recipe.algorithm).roles:
            recompute = role == "policy" and recipe.train.recompute
            self.models[role] = build_gpt(source.architecture, layout, at.pp, dtype, device, recompute)
            load_pretrained(self.models[role], source, layout, at)
        self._optimizer = Optimizer(self.models["policy"], recipe.optim, device)
        self._shards = LocalShards(self.models["policy"])  # only now: DDP has moved the parameters into its buffer

    def sync_weights(self, version: int) -> None:
        self._manager.send(self._shards.view, self._bridge)

    def logprobs(self, share: Share, role: Role) -> dict[int, TokenValues]:
        self._take_device()
        return self._pipeline.logprobs(self.models[role], share)

    def layer_outputs(self, share: Share) -> dict[int, TokenValues]:
        with layer_outputs(self.models["policy"]) as outputs:
            self.logprobs(share, "policy")
        return outputs if self._pipeline.at.tp == self._pipeline.at.dp == 0 else {}

    def compute_gradients(self, share: Share) -> GradientReport:
        self._take_device()
        return compute_policy_gradients(self._pipeline, self._optimizer, share, self._setup.recipe.algorithm)

    def apply_gradients(self, lr: float) -> float:
        return self._optimizer.step(lr)

    def save_policy(self, folder: Path) -> None:
        self._take_device()
        source, dtype, stream = self._setup.source, self._setup.dtype, self._manager.stream(self._shards.view)
        if torch.distributed.get_rank() == 0:
            tensors = whole_tensors(stream, source.architecture, dtype, torch.device("cpu"))
            save_pretrained(((name, tensor.clone()) for name, tensor in tensors), source, dtype, folder)
        else:
            deque(stream, maxlen=0)

    def _take_device(self) -> None:
        """Called before the models are used. A rank that only trains has its device to itself."""
