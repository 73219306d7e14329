"""Running a share of a batch through one model, with Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rlcore.core.batch import MicroBatch, Share
from rlcore.core.layout import Coordinates, Layout
from rlcore.formats.pretrained import Pretrained
from rlcore.layers.training import Routing
from rlcore.models.gpt import PackedGPT
from rlcore.trainer.packing import pack

Report = TypeVar("Report")


@dataclass(frozen=True)
class Pipeline:
    """Runs micro-batches through this rank's stages of one model. The caller holds the weights."""

    source: Pretrained
    layout: Layout
    at: Coordinates
    dtype: torch.dtype
    device: torch.device
    kernels: str = "pytorch"

    def run(
        self,
        chunks: Sequence[Any],
        share: Share,
        finish: Callable[..., tuple[Tensor, Report]],
        temperature: float,
        *,
        backward: bool,
    ) -> tuple[list[Report], list[Routing]]:
        """Each chunk is a `PackedGPT`, inside Megatron's DDP for a backward pass.

        On the last stage, `finish` turns the result of `PackedGPT.score` for each pack into a loss and a report.
        Of the ranks that run this share, one returns the reports. Each returns what its own routers did.
        """
        last: PackedGPT = chunks[-1].module if backward else chunks[-1]
        model, routings = self.source.architecture, []

        def forward_step(microbatches: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Callable[..., Any]]:
            packed = pack(next(microbatches), self.layout, self.device, model.shares_prefixes)
            if model.expert_layers:
                weight = 1 / max(1, share.totals.tokens) / len(model.expert_layers) if backward else 0.0
                packed.structure.loss_share = packed.scored * weight
                routings.append(packed.structure.routing)

            def loss_step(hidden: Tensor) -> tuple[Tensor, int, Report]:
                vocab = self.source.usable_vocab
                scores = last.score(hidden, packed.predictors, packed.targets, vocab, temperature, packed.candidates)
                loss, report = finish(packed, *map(packed.joined, scores))
                return loss, 0, report  # no token count: the loss already has its denominator

            return chunk(packed.ids, None, None, packed_seq_params=packed.structure), loss_step

        microbatches = self._padded(share.microbatches)
        with torch.set_grad_enabled(backward):
            reports: list[Report] = get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(microbatches) for _ in chunks],
                model=list(chunks),
                num_microbatches=len(microbatches),
                seq_length=self.layout.tp * self.layout.cp,  # unused: the stages tell each other every pack's length
                micro_batch_size=1,
                forward_only=not backward,
            )
        return reports if self.at.tp == self.at.cp == 0 else [], routings

    def _padded(self, microbatches: list[MicroBatch]) -> list[MicroBatch]:
        """An idle rank still takes part in the gradient reduction, and an interleaved schedule runs whole rounds."""
        multiple = self.layout.pp if self.layout.vpp > 1 else 1
        return microbatches + [[]] * (-len(microbatches) % multiple if microbatches else multiple)
