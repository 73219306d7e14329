"""The protocol of a generation engine: token ids in; token ids, log-probs and finish reasons out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rlcore.core.trajectory import TokenIds, Trajectory


class Stream(NamedTuple):
    """All that a sample's random numbers depend on."""

    seed: int
    draw: int
    sample: int
    turn: int = 0


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    top_k: int = 0  # these two are for evaluation: the trainer's log-probs know nothing of them
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    id: int
    prompt_ids: TokenIds
    sampling: Sampling
    stream: Stream


@dataclass(frozen=True)
class Completion:
    request_id: int
    trajectory: Trajectory  # holds the stop token, or the token that completed a stop string


class Engine(Protocol):
    """Takes single requests and batches them itself. Every request ends in exactly one completion."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests. Neighbours with the same prompt share its prefill."""

    def poll(self) -> list[Completion]:
        """Generate for a moment, and return what has finished since the last poll."""

    def abort(self, request_ids: Sequence[int]) -> None:
        """End requests early. The next poll returns them, with the finish reason "abort"."""

    def pause(self) -> None:
        """Stop generating. Unfinished requests keep their tokens."""

    def resume(self) -> None:
        """Go on generating, with the weights that the engine has now."""


def generate(
    engine: Engine, requests: Sequence[Request], meanwhile: Callable[[], None] = lambda: None
) -> list[Trajectory]:
    engine.submit(requests)  # in one call, so that batching, and so rounding, is repeatable
    finished: dict[int, Trajectory] = {}
    while len(finished) < len(requests):
        meanwhile()
        finished |= {completion.request_id: completion.trajectory for completion in engine.poll()}
    return [finished[request.id] for request in requests]
