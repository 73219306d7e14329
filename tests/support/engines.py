"""Driving an engine without a trainer."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from rlcore.compat.vllm import starting_vllm
from rlcore.core.engine import Request, Sampling, Stream
from rlcore.families.slice_map import SliceMap
from tests.support import tiny
from tests.support.pool import own_device
from tests.support.workers import pretrained

UNTIL_A_DIGIT = Sampling(40, 1.0, stop_ids=frozenset(range(7, 10)))


def stream(folder):
    source = pretrained(folder)
    return list(source.weights.read(SliceMap.of(source.architecture).whole()))


def text_of(ids):
    return "".join(tiny.TOKENS[token] for token in ids)


def requests(sampling=UNTIL_A_DIGIT, lengths=(5, 33, 1, 70), siblings=4):
    prompts = [np.random.default_rng(length).integers(101, size=length, dtype=np.int32) for length in lengths]
    return [
        Request(draw * siblings + sample, prompt, sampling, Stream(0, draw, sample))
        for draw, prompt in enumerate(prompts)
        for sample in range(siblings)
    ]


def finish(engine, count):
    done = {}
    while len(done) < count:
        done |= {completion.request_id: completion.trajectory for completion in engine.step()}
    return [done[key] for key in sorted(done)]


def ids_of(trajectories):
    return [trajectory.ids.tolist() for trajectory in trajectories]


@contextmanager
def async_scheduling():
    """On GPUs, vLLM schedules a step while the one before still runs. Its CPU platform switches that off."""
    if own_device().type == "cuda":
        yield
        return
    with starting_vllm(own_device()):
        from vllm.platforms.cpu import CpuPlatform

    check_config, configs = CpuPlatform.check_and_update_config, []

    def switch_it_on(config):
        check_config(config)
        config.scheduler_config.async_scheduling = True
        configs.append(config)

    with patch.object(CpuPlatform, "check_and_update_config", staticmethod(switch_it_on)):
        yield
    assert configs[0].max_concurrent_batches == 2
