"""Drawing replies, and comparing the log-probs that the engine, Megatron and transformers give their tokens."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlcore.cluster.worker import WorkerSetup
from rlcore.core.batch import TrainGroup, TrainSample, samples_of
from rlcore.core.engine import Sampling, Stream
from rlcore.core.trajectory import TokenIds, TokenValues, Trajectory
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.formats.transformers_model import TransformersModel
from rlcore.rollout.orchestrator import orchestrating, together
from rlcore.rollout.replicas import Replicas

_SAMPLES = 2


@dataclass(frozen=True)
class Gaps:
    """The absolute differences between two implementations' log-probs, one for each token."""

    first: str
    second: str
    values: TokenValues

    @property
    def typical(self) -> float:
        """The 90th percentile, but never the largest: one outlier cannot move it."""
        return float(np.sort(self.values)[::-1][max(1, len(self.values) // 10)])

    def are_within(self, bound: float) -> bool:
        return bool(self.typical <= bound and self.values.max() <= 10 * bound)


def sync_and_draw(
    setup: WorkerSetup, workers: WorkerGroup, prompts: Sequence[TokenIds], version: int = 0
) -> list[TrainGroup]:
    workers.subset(setup.placement.sync_ranks).call_all(Worker.sync_weights, version).result()
    sampling = Sampling(setup.recipe.rollout.max_new_tokens, setup.recipe.rollout.temperature)

    async def draw(replicas: Replicas) -> list[Trajectory]:
        streams = [
            Stream(setup.recipe.train.seed, draw, each) for draw in range(len(prompts)) for each in range(_SAMPLES)
        ]
        turns = [replicas.submit(prompts[stream.draw], sampling, stream) for stream in streams]
        return await together(map(asyncio.wrap_future, turns))

    with orchestrating(workers, setup.placement) as orchestrator:
        samples = [TrainSample(*pair) for pair in enumerate(orchestrator.run(draw(orchestrator.replicas)))]
    return [TrainGroup(ids, tuple(samples[draw * _SAMPLES :][:_SAMPLES])) for draw, ids in enumerate(prompts)]


def transformers_logprobs(oracle: TransformersModel, groups: Sequence[TrainGroup], temperature: float) -> TokenValues:
    pairs = [(group.prompt_ids, sample.trajectory.ids) for group in groups for sample in group.samples]
    return np.concatenate([oracle.logprobs(prompt, reply, temperature) for prompt, reply in pairs])


def compare_logprobs(
    groups: Sequence[TrainGroup], megatron: dict[int, TokenValues], transformers: TokenValues
) -> list[Gaps]:
    """Of each pair of the three. `megatron` is by the sample's key, and the groups hold the engine's."""
    values = {
        "transformers": transformers,
        "Megatron": np.concatenate([megatron[sample.key] for sample in samples_of(groups)]),
        "engine": np.concatenate([sample.trajectory.logprobs for sample in samples_of(groups)]),
    }
    pairs = [("Megatron", "transformers"), ("engine", "transformers"), ("engine", "Megatron")]
    return [Gaps(first, second, np.abs(values[first] - values[second])) for first, second in pairs]
