"""Random forests: as token paths, and as the groups of a batch."""

import numpy as np

from rlcore.core.batch import TrainGroup, TrainSample
from rlcore.core.trajectory import Trajectory
from rlcore.layers.context_parallel import deal_tokens


def random_paths(seed, depth, vocab=101, longest=24, roots=2):
    """Some path has `depth` segments. Others end early, also where further paths go on, and some are there twice."""
    generator, paths = np.random.default_rng(seed), []

    def grow(prefix, first_token, levels):
        rest = generator.integers(vocab, size=generator.integers(longest))
        path = np.concatenate([prefix, [first_token], rest]).astype(np.int32)
        paths.extend([path] * (generator.integers(1, 3) if levels == 1 else generator.integers(2)))
        if levels > 1:
            tokens = generator.choice(vocab, generator.integers(2, 4), replace=False)
            for number, token in enumerate(tokens):
                grow(path, token, generator.integers(1, levels) if number else levels - 1)

    for token in generator.choice(vocab, roots, replace=False):
        grow([], token, depth)
    return [paths[number] for number in generator.permutation(len(paths))]


def at_each_rank(forest, ranks):
    """The forest as attention gets it on each rank under context parallelism."""
    forest = forest.padded(-len(forest) % ranks)
    return [forest.with_queries(places) for places in deal_tokens(forest, ranks)]


def groups_along(paths, seed, vocab=101):
    """A sample for each path. Its prompt ends anywhere, so that shared tokens are scored too."""
    generator, groups = np.random.default_rng(seed), []
    for key, path in enumerate(paths):
        prompt, reply = np.split(path, [generator.integers(1, len(path) + 1)])
        ids = np.append(reply, generator.integers(vocab)).astype(np.int32)
        mask = np.append(generator.random(len(reply)) > 0.2, True)
        trajectory = Trajectory(ids, mask, np.full(len(ids), -4, np.float32), np.zeros(len(ids), np.int32), "length")
        advantages = np.full(len(ids), generator.normal(), np.float32)
        groups.append(TrainGroup(prompt, (TrainSample(key, trajectory, advantages),)))
    return groups


def depth_of(forest):
    depths = {None: 0}
    for number, segment in enumerate(forest.segments):
        depths[number] = depths[segment.parent] + 1
    return max(depths.values())
