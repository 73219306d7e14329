"""What a rollout produces."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rlcore.core.routes import HeldRoutes
from rlcore.core.support import Support

TokenIds = NDArray[np.int32]
TokenValues = NDArray[np.float32]
FinishReason = Literal["stop", "length", "abort"]
# Why a sample has no reward of its own. With "unavailable", the reply is not to blame, and the sample is left out.
# With the others it gets the floor; "limit" means that a limit ended it, and that nothing scored it.
FailureKind = Literal["error", "timeout", "limit", "unavailable"]


@dataclass(frozen=True)
class Trajectory:
    """Everything that follows the prompt. Each array has one entry per token."""

    ids: TokenIds
    mask: NDArray[np.bool_]  # true for the model's own tokens, which are the scored ones
    logprobs: TokenValues  # the engine's, under the distribution that it sampled
    versions: NDArray[np.int32]  # how many training steps the weights that drew the token had seen
    finish_reason: FinishReason
    replica: int = 0  # of the engine that drew it
    support: Support | None = None  # None if every token was drawn from the whole vocabulary
    routes: HeldRoutes | None = None  # the experts that the engine chose, for the prompt too

    @property
    def scored(self) -> int:
        """The number of the model's own tokens."""
        return int(np.count_nonzero(self.mask))

    @classmethod
    def given(cls, ids: TokenIds, mask: NDArray[np.bool_]) -> "Trajectory":
        """Tokens that no engine drew."""
        return cls(ids, mask, np.zeros(len(ids), np.float32), np.full(len(ids), -1, np.int32), "stop")


@dataclass(frozen=True)
class Score:
    reward: float
    parts: dict[str, float] = field(default_factory=dict)  # further numbers, which do not add to it
    lacks_a_part: bool = field(default=False, compare=False)  # one of the reward's functions does not apply to it

    def passes(self, pass_score: float) -> bool:
        return self.parts["accuracy"] >= 1 if "accuracy" in self.parts else self.reward >= pass_score


@dataclass(frozen=True)
class Sample:
    trajectory: Trajectory
    response: str  # the trajectory's text, with what a workflow has added
    score: Score | None  # None for a sample that is left out, and for a reply from the data
    turns: int = 1
    last_turn: str = ""  # what the model wrote after the last observation
    failure: FailureKind | None = None

    def passes(self, pass_score: float) -> bool:
        return self.score is not None and not self.failure and self.score.passes(pass_score)


@dataclass(frozen=True)
class Group:
    """The samples of one draw of one prompt."""

    draw: int  # counts prompts from the start of the run, so equal texts still make different groups
    prompt: str
    prompt_ids: TokenIds
    samples: tuple[Sample, ...]
    task_set: str = "data"
    variant: str = ""  # tells apart the problems that a workflow has made of one prompt and answer

    @cached_property
    def version(self) -> int:
        """That of its oldest token; 0 if the model has written none."""
        drawn = (each.trajectory.versions[each.trajectory.mask] for each in self.samples)
        return min((int(versions.min()) for versions in drawn if len(versions)), default=0)

    @property
    def has_failed(self) -> bool:
        """There is nothing to train on: each sample is left out, or has failed before the model's first token."""
        return not any(sample.score and sample.trajectory.mask.any() for sample in self.samples)
