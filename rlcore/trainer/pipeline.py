"""Running a share of a batch through one model, with Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rlcore.core.batch import MicroBatch, Share
from rlcore.core.layout import Coordinates, Layout
from rlcore.families.pretrained import Pretrained
from rlcore.models.gpt import PackedGPT
from rlcore.trainer.packing import Pack, pack

Report = TypeVar("Report")


@dataclass(frozen=True)
class Pipeline:
    """One model's part on this rank, apart from its weights."""

    source: Pretrained
    layout: Layout
    at: Coordinates
    dtype: torch.dtype
    device: torch.device

    def run(
        self,
        model: Any,
        share: Share,
        finish: Callable[[Pack, Tensor, Tensor], tuple[Tensor, Report]],
        temperature: float,
        *,
        backward: bool,
    ) -> list[Report]:
        """`model` is a `PackedGPT`, inside Megatron's DDP for a backward pass.

        On the last stage, `finish` turns the result of `PackedGPT.score` for each pack into a loss and a report.
        Of the ranks that run this share, one returns the reports.
        """
        gpt: PackedGPT = model.module if backward else model

        def forward_step(microbatches: Iterator[MicroBatch], module: Any) -> tuple[Tensor, Callable[..., Any]]:
            packed = pack(next(microbatches), self.source.architecture, self.layout, self.dtype, self.device)

            def loss_step(hidden: Tensor) -> tuple[Tensor, int, Report]:
                vocab = self.source.usable_vocab
                scores = gpt.score(hidden, packed.predictors, packed.targets, vocab, temperature)
                loss, report = finish(packed, *scores)
                return loss, 0, report  # no token count: the loss already has its denominator

            return module(packed.ids, None, None, packed_seq_params=packed.structure), loss_step

        microbatches = share.microbatches or [[]]  # an idle rank still takes part in the gradient reduction
        with torch.set_grad_enabled(backward):
            reports: list[Report] = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(microbatches),
                model=model,
                num_microbatches=len(microbatches),
                seq_length=self.layout.tp,  # unused: the stages tell each other every pack's length
                micro_batch_size=1,
                forward_only=not backward,
            )
        return reports if self.at.tp == 0 else []
