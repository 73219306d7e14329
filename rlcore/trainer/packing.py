"""From a micro-batch of groups to one padding-free row of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state
from numpy.typing import NDArray
from torch import Tensor

from rlcore.core.batch import MicroBatch, TrainSample, forest_of, samples_of
from rlcore.core.devices import on_device
from rlcore.core.layout import Layout
from rlcore.core.support import Candidates, Support
from rlcore.core.trajectory import TokenValues
from rlcore.layers.context_parallel import ContextSplit
from rlcore.layers.training import PackStructure


@dataclass(frozen=True)
class Pack:
    """The samples as a forest, in which each prefix that they share is computed once.

    Under context parallelism, a rank has some of the tokens, and scores the targets that those predict.
    """

    samples: list[TrainSample]
    ids: Tensor  # [1, own tokens]
    structure: PackStructure
    scored: int  # tokens, of all samples
    own_scored: Tensor  # [own scored]: the numbers of this rank's among those
    targets: Tensor  # [own scored]: their ids
    predictors: Tensor  # [own scored]: the own token that predicts each
    candidates: Candidates | None  # their supports; None if no sample has any

    def joined(self, own: Tensor) -> Tensor:
        """From each CP rank's [own scored] to [scored], so that a loss sees whole samples."""
        if self.structure.context.size == 1:
            return own
        return self.structure.context.summed(own.new_zeros(self.scored).index_copy(0, self.own_scored, own))

    def gather(self, field: Callable[[TrainSample], TokenValues | None]) -> Tensor | None:
        """A per-token field of the samples, as [scored]; None where the samples lack it."""
        columns = [np.empty(0, np.float32)]
        for sample in self.samples:
            values = field(sample)
            if values is None:
                return None
            columns.append(values[sample.trajectory.mask])
        return on_device(np.concatenate(columns), self.ids.device)


def by_sample(samples: list[TrainSample], scored: Tensor) -> dict[int, TokenValues]:
    """The inverse of `Pack.gather`, by sample key. Tokens that are not scored get 0."""
    result, remaining = {}, scored.cpu().numpy()
    for sample in samples:
        mask = sample.trajectory.mask
        result[sample.key] = np.zeros(len(mask), np.float32)
        result[sample.key][mask], remaining = np.split(remaining, [mask.sum()])
    return result


def pack(groups: MicroBatch, layout: Layout, device: torch.device, shares_prefixes: bool) -> Pack:
    forest, samples = forest_of(groups, shares_prefixes), samples_of(groups)
    targets, predictors = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for sample, segment in zip(samples, forest.last_segments, strict=True):
        mask = sample.trajectory.mask
        targets.append(sample.trajectory.ids[mask].astype(np.int64))
        predictors.append(forest.path_to(segment)[-len(mask) :][mask])
    # Context and sequence parallelism split the tokens evenly, and a rank without samples still needs something to run.
    multiple = layout.cp * (layout.tp if layout.sequence_parallel else 1)
    forest = forest.padded(-len(forest) % multiple if len(forest) else multiple)
    context = ContextSplit(forest, device, parallel_state.get_context_parallel_group() if layout.cp > 1 else None)
    by_token = np.stack([each[context.places] for each in (forest.ids, forest.positions, forest.path_counts)])
    ids, positions, counts = on_device(by_token, device)
    structure = PackStructure(forest=forest, context=context, positions=positions, sample_counts=counts)
    rows = np.full(len(forest), -1)
    rows[context.places] = np.arange(len(context.places))
    rows = rows[np.concatenate(predictors)]
    own = np.flatnonzero(rows >= 0)
    numbers, own_ids, own_rows = (on_device(each, device) for each in (own, np.concatenate(targets)[own], rows[own]))
    return Pack(
        samples, ids.unsqueeze(0), structure, len(rows), numbers, own_ids, own_rows, _candidates(samples, rows >= 0)
    )


def _candidates(samples: list[TrainSample], is_own: NDArray[np.bool_]) -> Candidates | None:
    """`is_own` selects this rank's of all scored tokens."""
    drawn = [sample.trajectory for sample in samples]
    if not any(each.support for each in drawn):
        return None
    support = Support.joined([(each.support or Support.whole(len(each.ids))).where(each.mask) for each in drawn])
    return support.where(is_own).candidates(np.concatenate([each.ids[each.mask] for each in drawn])[is_own])
