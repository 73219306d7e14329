"""A rank on whose device the trainer and the engine take turns. Weights pass within the process."""

from rlcore.cluster.engine_rank import EngineRank
from rlcore.cluster.trainer_rank import TrainerRank
from rlcore.core.batch import Share
from rlcore.core.roles import Role
from rlcore.core.trajectory import TokenValues
from rlcore.trainer.role_model import RoleModel


class ColocatedRank(TrainerRank, EngineRank):
    """In this order of bases the engine is built first, so vLLM sizes its cache on an empty device."""

    def sync_weights(self, version: int) -> None:
        policy, offloads = self._use("policy"), self._setup.recipe.train.offload
        if offloads:  # first, to make room for the engine's weights
            policy.offload_optimizer()
        self._load(self._manager.stream(self._read), version)
        if offloads:
            policy.offload()

    def forward(self, share: Share, role: Role) -> dict[int, TokenValues]:
        outputs = super().forward(share, role)
        if role == "reward" and self._setup.recipe.train.offload:  # the engine may go on generating
            self.models[role].offload()
        return outputs

    def _for_a_pass(self, role: Role) -> RoleModel:
        if role != "reward":  # it scores between rollouts, for which the engine must keep its weights
            self._engine.sleep()
        return super()._for_a_pass(role)
