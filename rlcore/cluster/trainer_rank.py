"""A rank that hosts a shard of the policy, and of the models beside it."""

from collections import deque
from itertools import chain
from pathlib import Path

import torch

from rlcore.cluster.model_rank import ModelRank
from rlcore.cluster.worker import WorkerSetup
from rlcore.core.batch import Share
from rlcore.core.files import new_folder, writing
from rlcore.core.roles import Role
from rlcore.core.seat import Seat
from rlcore.core.trajectory import TokenValues
from rlcore.formats.hf_folder import is_hub_name
from rlcore.formats.hub import Repository
from rlcore.formats.lora_weights import MergedWeights
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.stored_weights import Read
from rlcore.models.adapters import Factors, factors_replaced, frozen_factors
from rlcore.models.gpt import layer_outputs
from rlcore.trainer.state import StateTensors
from rlcore.weights.saver import SHARD_BYTES, write_hf_weights, write_peft_adapter, write_small_files
from rlcore.weights.shards import LocalShards
from rlcore.weights.streams import whole_tensors


class TrainerRank(ModelRank):
    def __init__(self, setup: WorkerSetup, seat: Seat) -> None:
        super().__init__(setup, seat)
        chunks, lora = self._use("policy").chunks, setup.source.lora
        self._shards = LocalShards(chunks)  # only now: DDP has moved the parameters into its buffer
        self._read: Read = MergedWeights(self._shards.view, lora) if lora else self._shards.view
        self._reference_factors: Factors = {}

    def sync_weights(self, version: int) -> None:
        self._use("policy")
        self._manager.send(self._read, self._bridge)

    def forward(self, share: Share, role: Role) -> dict[int, TokenValues]:
        if self._is_adapter(role):
            with factors_replaced(self.models["policy"].chunks, self._reference_factors):
                return super().forward(share, "policy")
        return super().forward(share, role)

    def layer_outputs(self, share: Share) -> dict[int, TokenValues]:
        with layer_outputs(self.models["policy"].chunks) as outputs:
            self.forward(share, "policy")
        return outputs if self._at.tp == self._at.dp == 0 else {}

    def start_afresh(self) -> None:
        policy = self._use("policy")
        policy.optimizer.begin_at(0)
        if reference := self.models.get("reference"):
            if self._setup.recipe.train.offload:
                policy.offload_optimizer()
            reference.restore()
            reference.copy_weights_of(policy)
        elif "reference" in self._setup.sources:
            self._reference_factors = frozen_factors(policy.chunks)

    def load_policy(self, source: Pretrained) -> None:
        self._use("policy").load_pretrained(source)

    def save_policy(self, folder: Path) -> None:
        self._use("policy")
        source, dtype, lora = self._setup.source, self._setup.dtype, self._setup.source.lora
        weights = self._manager.stream(self._read)
        adapter = self._manager_of(lora.slice_map).stream(self._shards.view) if lora else iter(())
        if torch.distributed.get_rank() > 0:
            deque(chain(weights, adapter), maxlen=0)
            return
        with writing(folder), new_folder(folder) as partial:
            write_hf_weights(whole_tensors(weights, self._slice_map), source, dtype, partial, SHARD_BYTES)
            if lora:
                base = self._setup.recipe.model.path
                model = Repository(base, source.folder.name if is_hub_name(base) else None)
                write_peft_adapter(
                    whole_tensors(adapter, lora.slice_map), lora, source.weights, model, partial / "adapter"
                )
            write_small_files(source, dtype, partial)

    def _is_adapter(self, role: Role) -> bool:
        """With LoRA, the reference is the policy with other factors."""
        return role == "reference" and self._setup.source.lora is not None

    def _blocks(self, role: Role) -> StateTensors:
        return (
            self.models["policy"].blocks(self._reference_factors) if self._is_adapter(role) else super()._blocks(role)
        )

    def _load_role(self, role: Role, folder: Path) -> None:
        if self._is_adapter(role):
            self._reference_factors = frozen_factors(self._use("policy").chunks)
            self.models["policy"].load(folder, self._reference_factors)
        else:
            super()._load_role(role, folder)
