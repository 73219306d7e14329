"""What both engines have in common: their interface, and the state of a request while it is being generated."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rlcore.core.engine import Completion, Request
from rlcore.core.errors import NotFinite, RunError
from rlcore.core.routes import ExpertIds, Routes
from rlcore.core.support import MAX_SUPPORT, Support
from rlcore.core.trajectory import FinishReason, TokenIds, Trajectory
from rlcore.weights.streams import Needs, WeightStream

Detokenize = Callable[[list[int]], str]


class Engine(Protocol):
    """One rank's part of an engine. It batches the requests itself, and each ends in one completion or an abort."""

    needs: Needs  # what this rank holds of the weights

    @property
    def has_work(self) -> bool: ...

    @property
    def has_weights(self) -> bool: ...

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests. Neighbours with the same prompt share its prefill."""

    def step(self) -> list[Completion]:
        """Run one decode step, and return the requests that it has finished."""

    def abort(self, request_ids: Sequence[int]) -> None:
        """Forget these requests. Ids of requests that have finished are ignored."""

    def sleep(self) -> None:
        """Give up the weights and the cache until the next load. Unfinished requests are then prefilled again."""

    def load_weights(self, stream: WeightStream, version: int) -> None:
        """Nothing computed with older weights survives. The cache takes its memory only at the next step."""

    def peak_gpu_memory(self) -> int:
        """The most bytes that the whole process has had in use on its GPU, the trainer's included."""

    def close(self) -> None:
        """Give up all memory and process groups for good, so that the process can build another engine."""


def generate(engine: Engine, requests: Sequence[Request]) -> list[Trajectory]:
    """Drive an engine directly, without a controller."""
    engine.submit(requests)
    finished: dict[int, Trajectory] = {}
    while engine.has_work:
        finished |= {completion.request_id: completion.trajectory for completion in engine.step()}
    return [finished[request.id] for request in requests]


class DrawnToken(NamedTuple):
    id: int
    logprob: float  # within its support
    support: Sequence[int] = ()  # the ids among which it was drawn, if its request asks for them


class Generation:
    """It decides where a reply ends, so stop tokens and stop strings mean the same in both engines."""

    def __init__(self, request: Request) -> None:
        self.request = request
        seed, *position = request.stream
        self.generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=position))
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._support_sizes, self._support_others = array("H"), array("i")
        self.next_route = request.sampling.routes_from  # the first position whose experts it lacks
        self._experts, self._no_experts = bytearray(), np.empty((0, 0, 0), np.uint8)  # the second has their shape
        self._set_context(request.prompt_ids)

    def _set_context(self, ids: TokenIds) -> None:
        self.context = ids  # what its prefill reads
        self.context_key = ids.tobytes()

    def restart(self) -> None:
        """Its keys and values are gone, so the next prefill covers its tokens so far too."""
        self._set_context(np.concatenate([self.request.prompt_ids, np.array(self.ids, np.int32)]))

    @property
    def position(self) -> int:
        """That of its newest token."""
        return len(self.request.prompt_ids) + len(self.ids) - 1

    @property
    def most_cached(self) -> int:
        """The most tokens that it can come to hold beyond its context."""
        return len(self.request.prompt_ids) + self.request.sampling.max_new_tokens - len(self.context)

    def append(self, drawn: DrawnToken, version: int, detokenize: Detokenize) -> FinishReason | None:
        token, logprob, support = drawn
        if not math.isfinite(logprob):
            raise NotFinite(
                f"the policy's logits are not finite after step {version}; the weights are probably damaged, so check "
                "them and try a lower optim.lr"
            )
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        sampling = self.request.sampling
        if sampling.records_support:
            if token not in support:
                raise RunError(
                    f"after step {version}, over {MAX_SUPPORT} tokens tie for a place among the policy's "
                    "rollout.top_k likeliest; the weights are probably damaged, so check them and try a lower "
                    "optim.lr"
                )
            self._support_sizes.append(len(support))
            self._support_others.extend([other for other in support if other != token])
        if token in sampling.stop_ids:
            return "stop"
        if sampling.stop_strings:
            # A token has at least one byte. One token more keeps a leading space, which some decoders drop.
            tail = detokenize(self.ids[-1 - max(len(text.encode()) for text in sampling.stop_strings) :])
            if any(text in tail for text in sampling.stop_strings):
                return "stop"
        return "length" if len(self.ids) == sampling.max_new_tokens else None

    def add_routes(self, start: int, experts: ExpertIds) -> None:
        """Of the positions from `start`. One that has routes keeps them: with those, it predicted the next token."""
        if self.next_route is not None:
            assert start <= self.next_route, "the engine has left out some routes"
            new = experts[self.next_route - start :]
            self._experts += new.tobytes()
            self.next_route += len(new)
            if not self._no_experts.shape[1]:
                self._no_experts = experts[:0].copy()

    def _routes(self) -> Routes | None:
        if (start := self.request.sampling.routes_from) is None:
            return None
        experts = np.frombuffer(self._experts, self._no_experts.dtype).reshape(-1, *self._no_experts.shape[1:])
        assert len(experts) >= self.position - start, "the engine has left out some routes"
        return Routes(start, experts[: self.position - start])

    def completion(self, reason: FinishReason) -> Completion:
        support = Support(np.array(self._support_sizes, np.uint16), np.array(self._support_others, np.int32))
        trajectory = Trajectory(
            ids=np.array(self.ids, np.int32),
            mask=np.ones(len(self.ids), np.bool_),
            logprobs=np.array(self._logprobs, np.float32),
            versions=np.array(self._versions, np.int32),
            finish_reason=reason,
            support=support if self.request.sampling.records_support else None,
        )
        return Completion(self.request.id, trajectory, self._routes())
