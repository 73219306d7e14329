"""From a micro-batch of groups to one padding-free row of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlcore.core.batch import MicroBatch, TrainSample
from rlcore.core.devices import on_device
from rlcore.core.layout import Layout
from rlcore.core.trajectory import TokenValues
from rlcore.layers.kind import Segment
from rlcore.layers.training import PackStructure


@dataclass(frozen=True)
class Pack:
    """Each prompt once, followed by its responses."""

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


def pack(groups: MicroBatch, layout: Layout, device: torch.device) -> Pack:
    ids: list[NDArray[np.int32]] = []
    positions: list[NDArray[np.int64]] = []
    sample_counts: list[NDArray[np.int64]] = []
    targets, predictors = [np.empty(0, np.int32)], [np.empty(0, np.int64)]
    segments: list[Segment] = []
    end = 0

    def append(tokens: NDArray[np.int32], first_position: int, samples: int) -> range:
        nonlocal end
        ids.append(tokens)
        positions.append(np.arange(first_position, first_position + len(tokens)))
        sample_counts.append(np.full(len(tokens), samples))
        end += len(tokens)
        return range(end - len(tokens), end)

    for group in groups:
        prompt = append(group.prompt_ids, 0, len(group.samples))
        responses = [append(sample.trajectory.ids[:-1], len(prompt), 1) for sample in group.samples]
        for sample, response in zip(group.samples, responses, strict=True):
            mask = sample.trajectory.mask
            targets.append(sample.trajectory.ids[mask])
            predictors.append(np.r_[prompt[-1], response.start : response.stop][mask])
        if len(responses) == 1:  # with nothing to share, it can join a block with other groups
            segments.append(Segment(range(prompt.start, end)))
        else:
            segments += [Segment(prompt), *(Segment(response, prefix=prompt) for response in responses)]
    # Sequence parallelism splits the tokens evenly, and a rank without samples still needs something to run.
    multiple = layout.tp if layout.sequence_parallel else 1
    segments.append(Segment(append(np.zeros(-end % multiple if end else multiple, np.int32), 0, 0)))

    def tensor(parts: list[NDArray[np.int32]] | list[NDArray[np.int64]]) -> Tensor:
        return on_device(np.concatenate(parts, dtype=np.int64), device)

    structure = PackStructure(segments=segments, positions=tensor(positions), sample_counts=tensor(sample_counts))
    samples = [sample for group in groups for sample in group.samples]
    return Pack(samples, tensor(ids).unsqueeze(0), structure, tensor(targets), tensor(predictors))
