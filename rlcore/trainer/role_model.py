"""This rank's shard of one role's model, with its optimizer if it is trained."""

from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from rlcore.algorithms.objectives import LossInputs, Objective
from rlcore.config.schema.learning import OptimConfig
from rlcore.core.batch import LossReport, Share, TrainSample
from rlcore.core.trajectory import TokenValues
from rlcore.families.any_decoder.architecture import AnyDecoder
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.pretrained import Pretrained
from rlcore.layers.training import Routing
from rlcore.models.any_decoder import TransformersChunk
from rlcore.models.gpt import build_chunks
from rlcore.models.megatron_config import Training, transformer_config, use_kernels
from rlcore.trainer.offload import Offload
from rlcore.trainer.optimizer import MASTER, Optimizer
from rlcore.trainer.packing import Pack, by_sample
from rlcore.trainer.pipeline import Pipeline
from rlcore.trainer.state import StateLoader, StateTensors, Weights, frozen_state, trained_state
from rlcore.weights.loader import load_masters, load_pretrained
from rlcore.weights.shards import LocalShards, find_shards

_PackReport = tuple[list[TrainSample], Tensor, list[tuple[str, Tensor, int]]]


class RoleModel:
    optimizer: Optimizer  # a frozen model has none

    def __init__(self, pipeline: Pipeline, optim: OptimConfig | None, training: Training, seed: int) -> None:
        source, layout, at, device = pipeline.source, pipeline.layout, pipeline.at, pipeline.device
        self._pipeline, self._offload, self._is_trained = pipeline, Offload(), optim is not None
        self._balances_load, self._seed = training.load_balancing_coef > 0, seed
        fuses_gradients = optim is not None and not source.lora
        config = transformer_config(source.architecture, layout, pipeline.dtype, device, training)
        use_kernels(config, pipeline.kernels, fuses_gradients=fuses_gradients)
        if isinstance(source.architecture, AnyDecoder):
            self.chunks = torch.nn.ModuleList([TransformersChunk(source.architecture, source.lora, config, device)])
        else:
            self.chunks = build_chunks(source.architecture, source.lora, config, layout, at.pp, device)
        self.load_pretrained(source)
        self._shards = find_shards(self.chunks, source.architecture.vocab)
        if optim:
            self.optimizer = Optimizer(list(self.chunks), optim, device, pipeline.kernels, training.overlap)
            if source.weights.is_finer_than_bfloat16 and not source.lora:
                owned = (each for each in self.optimizer.shards() if MASTER in each.state)
                masters = ((each.parameter, each.start, each.state[MASTER]) for each in owned)
                load_masters(self.chunks, masters, source, layout, at)

    def forward(self, share: Share, temperature: float) -> dict[int, TokenValues]:
        def finish(pack: Pack, outputs: Tensor, *_: Tensor) -> tuple[Tensor, tuple[list[TrainSample], Tensor]]:
            return outputs, (pack.samples, outputs)  # they are fetched only at the end: that waits for the device

        reports, _ = self._pipeline.run(list(self.chunks), share, finish, temperature, backward=False)
        return {key: values for report in reports for key, values in by_sample(*report).items()}

    def run(self, share: Share, objective: Objective, *, backward: bool) -> LossReport:
        """The loss is a local sum over one global denominator, so no split of the batch can change it."""

        def finish(
            pack: Pack, outputs: Tensor, entropy: Tensor, full: Tensor | None = None
        ) -> tuple[Tensor, _PackReport]:
            lengths = [length for sample in pack.samples if (length := int(sample.trajectory.mask.sum()))]
            if not lengths:  # the backward pass must still run, for the other ranks' collectives
                return outputs.sum(), (pack.samples, outputs.detach(), [])
            terms = objective.terms(
                LossInputs(outputs, entropy, outputs if full is None else full, lengths, pack.gather)
            )
            sums = [(name, values.detach().double().sum(), values.numel()) for name, values in terms.items()]
            return terms["loss"].sum() / objective.denominator(share.totals), (pack.samples, outputs.detach(), sums)

        if backward:
            self.optimizer.zero_gradients()
        chunks, report = self.optimizer.ddps if backward else list(self.chunks), LossReport([], {})
        packs, routings = self._pipeline.run(chunks, share, finish, objective.temperature, backward=backward)
        if share.inert is not None:
            inert = Share(share.inert, share.totals)
            more = self._pipeline.run(list(self.chunks), inert, finish, objective.temperature, backward=False)
            packs, routings = packs + more[0], routings + more[1]
        for samples, outputs, sums in packs:
            report.outputs.update(by_sample(samples, outputs))
            totals = torch.stack([total for _, total, _ in sums]).tolist() if sums else []
            report.sums.extend((name, total, count) for (name, _, count), total in zip(sums, totals, strict=True))
        self._add_routing(report, routings if backward else [])
        return report

    def _add_routing(self, report: LossReport, routings: list[Routing]) -> None:
        for routing in routings:
            report.assignments.extend((layer, counts.cpu().numpy()) for layer, counts in routing.assignments.items())
        if self._balances_load and routings:  # every rank has a part of this loss, and one counts the mini-batch
            loss = sum(part.item() for routing in routings for part in routing.losses.values())
            report.sums.append(("load_balancing_loss", loss, int(torch.distributed.get_rank() == 0)))

    def gradients(self) -> list[tuple[Slice, Tensor]]:
        """The last backward pass's, for each slice of a trained tensor that this rank holds. Every rank must ask."""
        source = self._pipeline.source
        slice_map = source.lora.slice_map if source.lora else SliceMap.of(source.architecture)
        self.optimizer.gather_gradients()
        shards = LocalShards(self.chunks, lambda weight: vars(weight).get("main_grad", weight.detach()))
        pieces = slice_map.held_at(self._pipeline.layout, self._pipeline.at)
        return [(piece, shards.view(piece)) for piece in pieces if not piece.is_fixed]

    @torch.no_grad()
    def copy_weights_of(self, other: "RoleModel") -> None:
        for ours, theirs in zip(self.chunks.parameters(), other.chunks.parameters(), strict=True):
            ours.copy_(theirs)

    def load_pretrained(self, source: Pretrained) -> None:
        load_pretrained(self.chunks, source, self._pipeline.layout, self._pipeline.at, self._seed)

    def blocks(self, weights: Weights | None = None) -> StateTensors:
        """What this rank saves of the model, or of other `weights` in place of its own. Nothing is moved."""
        self.wait_for_weights()
        if weights is None and self._is_trained:
            fixed = {each: each for each in self._own_weights() if not each.requires_grad}
            readable = self._offload.readable
            return chain(
                trained_state(self._shards, self.optimizer, readable), frozen_state(self._shards, fixed, readable)
            )
        return frozen_state(self._shards, self._own_weights() if weights is None else weights, self._offload.readable)

    def load(self, folder: Path, weights: Weights | None = None) -> None:
        """The counterpart of `blocks`, whatever layout saved them."""
        loader = StateLoader(folder, self._shards)
        loader.load_weights(self._own_weights() if weights is None else weights)
        if weights is None and self._is_trained:
            loader.load_optimizer(self.optimizer)

    def _own_weights(self) -> Weights:
        """Without an adapter's base."""
        has_base = self._is_trained and self._pipeline.source.lora
        return {each: each for each in self.chunks.parameters() if each.requires_grad or not has_base}

    def wait_for_weights(self) -> None:
        """Wait for the last step's weights. Only a forward pass may begin without them."""
        if self._is_trained:
            self.optimizer.finish_gathering()

    def offload_optimizer(self) -> None:
        self.wait_for_weights()
        if self._is_trained:
            self._offload.move(self.optimizer.gradient_buffers(), keep_values=False)
            self._offload.move(self.optimizer.state())

    def offload(self) -> None:
        self.offload_optimizer()
        self._offload.move(self.chunks.parameters())

    def restore(self) -> None:
        self._offload.restore()
