"""From a micro-batch of groups to one padding-free row of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlcore.core.batch import MicroBatch, TrainSample, forest_of, samples_of
from rlcore.core.devices import on_device
from rlcore.core.layout import Layout
from rlcore.core.trajectory import TokenValues
from rlcore.layers.training import PackStructure


@dataclass(frozen=True)
class Pack:
    """The samples as a forest, in which each prefix that they share is computed once."""

    samples: list[TrainSample]
    ids: Tensor  # [1, tokens]
    structure: PackStructure
    targets: Tensor  # [scored]: the scored tokens of all samples, in order
    predictors: Tensor  # [scored]: the position that predicts each target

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
    # Sequence parallelism splits the tokens evenly, and a rank without samples still needs something to run.
    multiple = layout.tp if layout.sequence_parallel else 1
    forest = forest.padded(-len(forest) % multiple if len(forest) else multiple)
    ids, positions, counts = on_device(np.stack([forest.ids, forest.positions, forest.path_counts]), device)
    structure = PackStructure(forest=forest, positions=positions, sample_counts=counts)
    scored = (on_device(np.concatenate(each), device) for each in (targets, predictors))
    return Pack(samples, ids.unsqueeze(0), structure, *scored)
