"""A rank that hosts a shard of some Megatron models."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from rlcore.algorithms.objectives import objectives_for
from rlcore.cluster.base import Rank
from rlcore.cluster.worker import WorkerSetup
from rlcore.compat.megatron import destroy_megatron_groups
from rlcore.core.batch import LossReport, Share
from rlcore.core.roles import ObjectiveName, Role, role_trained_by
from rlcore.core.seat import Seat
from rlcore.core.trajectory import TokenValues
from rlcore.formats.checkpoint import folder_of
from rlcore.models.megatron_config import Training, initialize_megatron
from rlcore.trainer.pipeline import Pipeline
from rlcore.trainer.role_model import RoleModel
from rlcore.trainer.state import StateTensors, Written, write_state


class ModelRank(Rank):
    _writing: Future[Written]

    def __init__(self, setup: WorkerSetup, seat: Seat) -> None:
        super().__init__(setup, seat)
        recipe = setup.recipe
        layouts = {role: site.layout for role, site in setup.placement.sites.items() if seat.rank in site.ranks}
        # Models on the same ranks differ at most in the layers per stage, so they share Megatron's groups.
        self._at = initialize_megatron(next(iter(layouts.values())), seat.device)
        self._objectives = objectives_for(recipe, setup.working_folder)
        self.models: dict[Role, RoleModel] = {}
        self._roles = list(layouts)
        if setup.source.lora:
            layouts.pop("reference", None)  # the policy stands in for it
        for role, layout in layouts.items():
            self._offload_all_but(role)
            pipeline = Pipeline(setup.sources[role], layout, self._at, setup.dtype, seat.device, setup.kernels)
            optim = {"policy": recipe.optim, "critic": recipe.critic.optim}.get(role) if setup.trains else None
            balancing = recipe.train.load_balancing_coef if role == "policy" else 0.0
            overlap = layout.dp > 1 and (
                seat.device.type == "cuda" if recipe.train.overlap is None else recipe.train.overlap
            )
            training = Training(recipe.train.recompute, balancing, overlap) if optim else Training()
            self.models[role] = RoleModel(pipeline, optim, training, recipe.train.seed)

    def forward(self, share: Share, role: Role) -> dict[int, TokenValues]:
        return self._for_a_pass(role).forward(share, self._setup.recipe.rollout.temperature)

    def compute_loss(self, share: Share, objective: ObjectiveName) -> LossReport:
        return self._use(role_trained_by(objective)).run(share, self._objectives[objective], backward=False)

    def compute_gradients(self, share: Share, objective: ObjectiveName = "reinforcement") -> LossReport:
        return self._for_a_pass(role_trained_by(objective)).run(share, self._objectives[objective], backward=True)

    def apply_gradients(self, lr: float, role: Role = "policy") -> float:
        return self.models[role].optimizer.step(lr)

    def begin_saving(self, folder: Path, roles: Sequence[Role], in_background: bool) -> None:
        state = {role: self._blocks(role) for role in roles if role in self._roles}
        self._writing = write_state(folder, state, in_background=in_background)

    def is_saved(self) -> bool:
        return self._writing.done()

    def end_saving(self) -> Written:
        return self._writing.result()

    def load_state(self, folder: Path, roles: Sequence[Role]) -> None:
        for role in (role for role in roles if role in self._roles):
            self._load_role(role, folder_of(role, folder))

    def close(self) -> None:
        for role in self.models:
            self.models[role].settle()  # no collective may be under way when its group goes
        destroy_megatron_groups()
        super().close()

    def _blocks(self, role: Role) -> StateTensors:
        return self.models[role].blocks()

    def _load_role(self, role: Role, folder: Path) -> None:
        self._use(role).load(folder)

    def _use(self, role: Role) -> RoleModel:
        """The role's model, on the device and with all of its weights."""
        (model := self._for_a_pass(role)).settle()
        return model

    def _for_a_pass(self, role: Role) -> RoleModel:
        """The weights of the last step may still be on their way."""
        self._offload_all_but(role)
        self.models[role].restore()
        return self.models[role]

    def _offload_all_but(self, role: Role) -> None:
        if self._setup.recipe.train.offload:
            for idle in self.models.keys() - {role}:
                self.models[idle].offload()
