"""The newest replies of an asynchronous run. Its batches may hold no token of the current weights for the guard."""

from collections import defaultdict, deque

from rlcore.core.batch import TrainGroup, TrainSample
from rlcore.core.trajectory import TokenIds, Trajectory

EVERY = 10  # steps: each time, the update may have to wait for them
_TURNS, _TOKENS = 64, 4096  # either is enough


class Witnesses:
    def __init__(self) -> None:
        self._turns: deque[tuple[TokenIds, Trajectory]] = deque(maxlen=_TURNS)
        self._due_at = 1  # a run's first batch is all of the current weights

    def note(self, prompt_ids: TokenIds, turn: Trajectory) -> None:
        self._turns.append((prompt_ids, turn))

    def is_due(self, version: int) -> bool:
        return version >= self._due_at

    def suffice(self, version: int) -> bool:
        counts = [(turn.versions == version).sum() for _, turn in self._of(version)]
        return len(counts) == _TURNS or sum(counts) >= _TOKENS

    def take(self, version: int) -> list[TrainGroup]:
        prompts, samples, tokens = {}, defaultdict(list), 0
        for key, (ids, turn) in enumerate(self._of(version)):
            if tokens < _TOKENS:
                prompts[ids.tobytes()] = ids
                samples[ids.tobytes()].append(TrainSample(key, turn))
                tokens += (turn.versions == version).sum()
        if samples:
            self._due_at = version + EVERY
        return [TrainGroup(prompts[key], tuple(own)) for key, own in samples.items()]

    def _of(self, version: int) -> list[tuple[TokenIds, Trajectory]]:
        return [(ids, turn) for ids, turn in self._turns.copy() if version in turn.versions]
