"""Driving an engine without a trainer."""

import numpy as np

from rlcore.core.engine import Request, Sampling, Stream
from rlcore.families.slice_map import SliceMap
from tests.support import tiny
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
