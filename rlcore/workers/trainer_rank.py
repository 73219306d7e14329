"""A rank that hosts a shard of the policy, and of the models beside it."""

from collections import deque
from pathlib import Path

import torch

from rlcore.core.batch import Share
from rlcore.core.seat import Seat
from rlcore.core.trajectory import TokenValues
from rlcore.models.layer_outputs import layer_outputs
from rlcore.weights.local_shards import LocalShards
from rlcore.weights.saver import save_pretrained
from rlcore.weights.streams import whole_tensors
from rlcore.workers.model_rank import ModelRank
from rlcore.workers.setup import WorkerSetup


class TrainerRank(ModelRank):
    def __init__(self, setup: WorkerSetup, seat: Seat) -> None:
        super().__init__(setup, seat)
        self._shards = LocalShards(self._use("policy").gpt)  # only now: DDP has moved the parameters into its buffer

    def sync_weights(self, version: int) -> None:
        self._use("policy")
        self._manager.send(self._shards.view, self._bridge)

    def layer_outputs(self, share: Share) -> dict[int, TokenValues]:
        with layer_outputs(self.models["policy"].gpt) as outputs:
            self.forward(share, "policy")
        return outputs if self._at.tp == self._at.dp == 0 else {}

    def start_afresh(self) -> None:
        policy = self._use("policy")
        policy.optimizer.forget()
        if reference := self.models.get("reference"):
            if self._setup.recipe.train.offload:
                policy.offload_optimizer()
            reference.restore()
            reference.copy_weights_of(policy)

    def save_policy(self, folder: Path) -> None:
        self._use("policy")
        source, dtype, stream = self._setup.source, self._setup.dtype, self._manager.stream(self._shards.view)
        if torch.distributed.get_rank() == 0:
            tensors = whole_tensors(stream, source.architecture, dtype, torch.device("cpu"))
            save_pretrained(((name, tensor.clone()) for name, tensor in tensors), source, dtype, folder)
        else:
            deque(stream, maxlen=0)
