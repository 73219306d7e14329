"""This rank's shard of one role's model, with its optimizer if it is trained."""

import torch
from torch import Tensor

from rlcore.algorithms.objectives import LossInputs, Objective
from rlcore.config.schema import OptimConfig
from rlcore.core.batch import LossReport, Share, TrainSample
from rlcore.core.trajectory import TokenValues
from rlcore.models.gpt import build_gpt
from rlcore.trainer.offload import Offload
from rlcore.trainer.optimizer import Optimizer
from rlcore.trainer.packing import Pack, by_sample
from rlcore.trainer.pipeline import Pipeline
from rlcore.weights.loader import load_pretrained

_PackReport = tuple[list[TrainSample], Tensor, list[tuple[str, Tensor, int]]]


class RoleModel:
    optimizer: Optimizer  # a frozen model has none

    def __init__(self, pipeline: Pipeline, optim: OptimConfig | None, recompute: bool) -> None:
        source, layout, at, device = pipeline.source, pipeline.layout, pipeline.at, pipeline.device
        self._pipeline, self._offload, self._is_trained = pipeline, Offload(), optim is not None
        self.gpt = build_gpt(source.architecture, layout, at.pp, pipeline.dtype, device, recompute and self._is_trained)
        load_pretrained(self.gpt, source, layout, at)
        if optim:
            self.optimizer = Optimizer(self.gpt, optim, device)

    def forward(self, share: Share, temperature: float) -> dict[int, TokenValues]:
        def finish(pack: Pack, outputs: Tensor, _: Tensor) -> tuple[Tensor, dict[int, TokenValues]]:
            return outputs, by_sample(pack.samples, outputs)

        reports = self._pipeline.run(self.gpt, share, finish, temperature, backward=False)
        return {key: values for report in reports for key, values in report.items()}

    def run(self, share: Share, objective: Objective, *, backward: bool) -> LossReport:
        """The loss is a local sum over one global denominator, so no split of the batch can change it."""

        def finish(pack: Pack, outputs: Tensor, entropy: Tensor) -> tuple[Tensor, _PackReport]:
            lengths = [length for sample in pack.samples if (length := int(sample.trajectory.mask.sum()))]
            if not lengths:  # the backward pass must still run, for the other ranks' collectives
                return outputs.sum(), (pack.samples, outputs.detach(), [])
            terms = objective.terms(LossInputs(outputs, entropy, lengths, pack.gather))
            sums = [(name, values.detach().double().sum(), values.numel()) for name, values in terms.items()]
            return terms["loss"].sum() / objective.denominator(share.totals), (pack.samples, outputs.detach(), sums)

        if backward:
            self.optimizer.zero_gradients()
        model, report = self.optimizer.ddp if backward else self.gpt, LossReport([], {})
        for samples, outputs, sums in self._pipeline.run(
            model, share, finish, objective.temperature, backward=backward
        ):
            report.outputs.update(by_sample(samples, outputs))
            report.sums.extend((name, total.item(), count) for name, total, count in sums)
        return report

    @torch.no_grad()
    def copy_weights_of(self, other: "RoleModel") -> None:
        for ours, theirs in zip(self.gpt.parameters(), other.gpt.parameters(), strict=True):
            ours.copy_(theirs)

    def offload_optimizer(self) -> None:
        if self._is_trained:
            self._offload.move(self.optimizer.gradient_buffers(), keep_values=False)
            self._offload.move(self.optimizer.state())

    def offload(self) -> None:
        self.offload_optimizer()
        self._offload.move(self.gpt.parameters())

    def restore(self) -> None:
        self._offload.restore()
