"""What the controller sends to the trainer."""

from dataclasses import dataclass

from rlcore.core.trajectory import TokenIds, TokenValues, Trajectory


@dataclass(frozen=True)
class TrainSample:
    """A trajectory and what the loss needs beside it. Each array has one entry per trajectory token."""

    key: int  # unique in the step; results come back under it
    trajectory: Trajectory
    advantages: TokenValues | None = None
    old_logprobs: TokenValues | None = None  # None while the weights are still those of the step's start
    reference_logprobs: TokenValues | None = None


@dataclass(frozen=True)
class TrainGroup:
    """Samples that share one computation of their prompt: a whole group, or a part of one."""

    prompt_ids: TokenIds
    samples: tuple[TrainSample, ...]

    @property
    def input_lengths(self) -> list[int]:
        """A response's last token predicts nothing, so the model never reads it."""
        return [len(sample.trajectory.ids) - 1 for sample in self.samples]

    @property
    def tokens(self) -> int:
        """The positions that the group takes in a pack."""
        return len(self.prompt_ids) + sum(self.input_lengths)

    @property
    def scored_tokens(self) -> int:
        return sum(int(sample.trajectory.mask.sum()) for sample in self.samples)


MicroBatch = list[TrainGroup]


@dataclass(frozen=True)
class Share:
    """One DP rank's part of a mini-batch."""

    microbatches: list[MicroBatch]  # may be empty
    total_scored_tokens: int  # of the whole mini-batch: every rank's loss has this denominator


@dataclass(frozen=True)
class GradientReport:
    metrics: dict[str, float]  # they add up over ranks
    logprobs: dict[int, TokenValues]  # from the forward pass, by the sample's key
