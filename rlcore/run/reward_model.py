"""A learned reward: a sequence classifier on Megatron reads each finished chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix

import numpy as np

from rlcore.chat.format import ChatFormat, Message
from rlcore.core.batch import TrainGroup, TrainSample
from rlcore.core.errors import first_line
from rlcore.core.trajectory import TokenIds, Trajectory
from rlcore.rewards.results import MAX_REWARD, Failure
from rlcore.run.remote_model import RemoteModel


@dataclass(frozen=True)
class RewardModel:
    model: RemoteModel
    chat: ChatFormat  # its own: it need not share the policy's tokenizer
    weight: float

    def score(self, chats: Sequence[list[Message]]) -> list[float | Failure]:
        """Neighbours with the same prompt share its computation."""
        encoded = [self._encode(messages) for messages in chats]
        readable = {key: ids for key, ids in enumerate(encoded) if not isinstance(ids, Failure)}
        siblings = groupby(readable, key=lambda key: chats[key][:-1])
        groups = [group for _, keys in siblings for group in _sharing({key: readable[key] for key in keys})]
        values = self.model.forward(groups).result()
        return [ids if isinstance(ids, Failure) else _finite(float(values[key][-1])) for key, ids in enumerate(encoded)]

    def _encode(self, messages: list[Message]) -> TokenIds | Failure:
        architecture = self.model.balancer.model
        try:
            ids = self.chat.encode_finished(messages)
        except Exception as error:  # a template can raise anything
            return Failure(f"the reward model's chat template failed: {first_line(error)}")
        if len(ids) > architecture.context:
            return Failure(f"the chat has {len(ids)} tokens, over the reward model's {architecture.context}")
        if ids.max(initial=0) >= architecture.vocab:
            return Failure(f"the chat has token {ids.max()}, which the reward model lacks")
        # transformers reads the score at the last token that is not padding, even where the template wrote that.
        (real,) = np.nonzero(ids != architecture.padding_id)
        return ids[: real[-1] + 1] if len(real) else Failure("the chat has no tokens for the reward model")


def _sharing(sequences: dict[int, TokenIds]) -> list[TrainGroup]:
    shared = len(commonprefix([ids.tolist() for ids in sequences.values()]))  # noqa: RUF071 (these are no paths)
    if not shared:
        return [group for key, ids in sequences.items() for group in _sharing({key: ids})]
    samples = []
    for key, ids in sequences.items():
        rest = np.append(ids[shared:], np.int32(0))  # a token's value comes from the position before it
        samples.append(TrainSample(key, Trajectory.given(rest, np.arange(len(rest)) == len(rest) - 1)))
    return [TrainGroup(next(iter(sequences.values()))[:shared], tuple(samples))]


def _finite(score: float) -> float | Failure:
    return score if abs(score) <= MAX_REWARD else Failure(f"the reward model's score is {score}")
