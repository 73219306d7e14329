"""Routing and the channel, on real engines that run in threads."""

import asyncio
import socket
import threading

import numpy as np
import pytest
import torch

from rlcore.core.engine import Sampling, Stream
from rlcore.core.errors import RankFailure
from rlcore.core.workers import RankInfo
from rlcore.engines.replica import Replica
from rlcore.rollout.orchestrator import together
from tests.support.tasks import RecordingEngine, orchestrator_on


@pytest.fixture
def engines(tiny_model):
    return [RecordingEngine(tiny_model) for _ in range(2)]


def submit(orchestrator, length, tokens=2, replica=None):
    turn = orchestrator.replicas.submit(np.full(length, 9, np.int32), Sampling(tokens, 1.0), Stream(0, 0, 0), replica)
    return asyncio.wrap_future(turn)


@pytest.mark.parametrize(
    ("lengths", "expected"), [([50, 50, 5, 5, 6, 6], [0, 0, 1, 1, 1, 1]), ([5, 5, 5, 5], [0, 0, 1, 1])]
)
def test_replicas_are_balanced_by_tokens_and_siblings_stay_together(engines, lengths, expected):
    async def replicas_of_turns():
        return [turn.replica for turn in await together([submit(orchestrator, length) for length in lengths])]

    with orchestrator_on(*engines) as orchestrator:
        assert [orchestrator.run(replicas_of_turns()) for _ in range(2)] == [expected] * 2, "finished ones are no load"
    assert [len(engine.submitted) for engine in engines] == [2, 2]


@pytest.mark.parametrize(("runs_ahead", "expected"), [(False, [4, 4]), (True, [1, 7])])
def test_a_slow_replica_gets_less_only_where_timing_may_matter(engines, runs_ahead, expected):
    async def replicas_of_turns():
        await together([submit(orchestrator, 5, replica=number) for number in range(2)])
        slow, fast = orchestrator.replicas._replicas
        assert slow.recent_tokens == fast.recent_tokens == 2 and fast.recent_seconds > 0
        slow.recent_seconds = 10 * fast.recent_seconds
        return [turn.replica for turn in await together([submit(orchestrator, 100 + n) for n in range(8)])]

    with orchestrator_on(*engines, runs_ahead=runs_ahead) as orchestrator:
        assert np.bincount(orchestrator.run(replicas_of_turns())).tolist() == expected


def test_a_replica_does_not_wait_for_another(engines):
    """The first is stuck in a decode step until the second has served ten turns, one after the other."""
    released, step = threading.Event(), engines[0].step
    engines[0].step = lambda: released.wait() and step()

    async def play():
        slow = submit(orchestrator, 5, replica=0)
        for _ in range(10):
            assert (await submit(orchestrator, 7)).replica == 1
        released.set()
        return await slow

    with orchestrator_on(*engines) as orchestrator:
        assert len(orchestrator.run(play()).ids) == 2


def test_a_cancelled_request_leaves_the_engine_and_the_load(engines):
    async def play():
        endless = submit(orchestrator, 5, tokens=1000)
        await submit(orchestrator, 6, replica=0)
        endless.cancel()
        await submit(orchestrator, 6, replica=0)

    with orchestrator_on(*engines) as orchestrator:
        orchestrator.run(play())
        assert not engines[0].has_work and not orchestrator.replicas.has_requests


def test_only_a_replica_that_makes_no_progress_is_silent(engines):
    released, step = threading.Event(), engines[1].step
    engines[1].step = lambda: released.wait() and step()

    async def watch():
        stuck = submit(orchestrator, 5, replica=1)
        for _ in range(2):  # it may have been heard once before it got stuck
            await asyncio.sleep(0.6)
            while (silent := orchestrator.replicas._silent_ranks()) == [0, 1]:
                await asyncio.sleep(0.1)
        released.set()
        await stuck
        return silent

    with orchestrator_on(*engines) as orchestrator:
        assert orchestrator.run(watch()) == [1]


def test_a_broken_channel_is_a_ranks_failure(engines):
    async def play():
        orchestrator.replicas._replicas[1].writer.transport.abort()
        await submit(orchestrator, 5, replica=1)

    with pytest.raises(RankFailure, match="engine on rank 1 has broken"), orchestrator_on(*engines) as orchestrator:
        orchestrator.run(play())


def test_a_connection_without_the_secret_is_closed_and_the_controller_still_gets_in(engines):
    replica = Replica(engines[0], RankInfo(torch.device("cpu")))
    host, port, secret = replica.open_channel()
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(bytes(len(secret)))
        assert stranger.recv(1) == b""
    with socket.create_connection((host, port)) as controller:
        controller.sendall(secret)
    replica.generate()  # it returns, because the controller has come and gone
    replica.close()
