"""An episode's token ids, which only ever grow at their end."""

from collections.abc import Sequence

import numpy as np

from rlcore.core.trajectory import FinishReason, TokenIds, Trajectory


class TokenLog:
    def __init__(self, prompt_ids: TokenIds) -> None:
        self.ids = prompt_ids
        self.turns: list[tuple[int, Trajectory]] = []  # each with the place at which it begins

    def add_given(self, ids: TokenIds) -> None:
        self.ids = np.concatenate([self.ids, ids])

    def add_drawn(self, turn: Trajectory) -> None:
        self.turns.append((len(self.ids), turn))
        self.add_given(turn.ids)

    @property
    def end(self) -> int:
        """Of the last turn. The model never saw what was added after it."""
        return self.turns[-1][0] + len(self.turns[-1][1].ids) if self.turns else 0

    def trajectory(self, start: int, finish_reason: FinishReason) -> Trajectory:
        ids = self.ids[start : self.end]
        whole = Trajectory.given(ids, np.zeros(len(ids), np.bool_))
        for at, turn in self.turns:
            own = slice(at - start, at - start + len(turn.ids))
            whole.mask[own], whole.logprobs[own], whole.versions[own] = turn.mask, turn.logprobs, turn.versions
        replica = self.turns[-1][1].replica if self.turns else 0
        return Trajectory(ids, whole.mask, whole.logprobs, whole.versions, finish_reason, replica)


def shared_prompt(prompt_ids: TokenIds, logs: Sequence[TokenLog]) -> TokenIds:
    """All of the task's prompt, unless a workflow has added messages to it before the first turn."""
    for log in (log for log in logs if log.turns):
        own = log.ids[: min(len(prompt_ids), log.turns[0][0])]
        (differences,) = np.nonzero(own != prompt_ids[: len(own)])
        prompt_ids = prompt_ids[: differences[0] if len(differences) else len(own)]
    return prompt_ids
