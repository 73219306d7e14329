from contextlib import closing, contextmanager

import numpy as np

from rlcore.config.load import load_recipe
from rlcore.core.trajectory import Group, Sample, Score, Trajectory
from rlcore.monitor.diagnosis.watch import Watch
from rlcore.monitor.loggers import Loggers, RunInfo, logger_makers
from rlcore.run.log import RunLog


def trajectory(ids, finish_reason="length", version=0):
    ones = np.ones(len(ids), np.float32)
    return Trajectory(np.array(ids, np.int32), ones > 0, -ones, np.full(len(ids), version, np.int32), finish_reason)


def scored_group(draw, rewards, version=0):
    """A reward of None is a sample that is left out."""
    tokens = trajectory([7, 8], version=version)
    samples = (
        Sample(tokens, "01", None, failure="unavailable") if reward is None else Sample(tokens, "01", Score(reward))
        for reward in rewards
    )
    return Group(draw, "prompt", np.array([0, 9], np.int32), tuple(samples))


@contextmanager
def run_log(folder, *overrides, resumed_at=0):
    recipe = load_recipe({"model": {"path": "m"}, "data": {"path": "d"}}, overrides)
    with closing(Loggers(recipe.log, logger_makers(recipe.log), RunInfo(folder, "id", {}, resumed_at))) as loggers:
        yield RunLog(folder, resumed_at, loggers, Watch(recipe))
