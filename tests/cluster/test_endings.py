"""However a run ends, it says why and leaves no process behind."""

import os
import signal

import pytest

from tests.support.processes import endless_run
from tests.support.runs import rlcore

LAUNCHERS = pytest.mark.parametrize("ranks", [None, 2], ids=["ray", "torchrun"])

# Python runs this file in every process of the job, so one rank fails while its peer waits in a collective.
FAULT = """
import sys

class Injector:
    def find_spec(self, name, *_):
        if name == "rlcore.workers.engine_rank":
            import torch.distributed, rlcore.trainer.optimizer
            if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
                rlcore.trainer.optimizer.Optimizer.zero_gradients = lambda self: 1 / 0

sys.meta_path.insert(0, Injector())
"""


@LAUNCHERS
def test_ctrl_c(tiny_recipe, tmp_path, ranks):
    with endless_run(tiny_recipe, tmp_path, "parallel.pp=2", ranks=ranks) as run:
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(60) == (1 if ranks else 130)
        assert run.survivors() == []
        assert "interrupted" in run.output and "rlcore/" not in run.output


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_the_controller_alone(tiny_recipe, tmp_path, number, status):
    with endless_run(tiny_recipe, tmp_path) as run:
        run.process.send_signal(number)
        assert run.process.wait(60) == status
        assert run.survivors() == []


def test_a_killed_rank(tiny_recipe, tmp_path):
    with endless_run(tiny_recipe, tmp_path, "parallel.pp=2") as run:
        next(each for each in run.descendants if each.name().startswith("ray::RankActor")).kill()
        assert run.process.wait(60) == 1
        assert run.survivors() == []
        assert "died; it may have run out of memory" in run.output


@LAUNCHERS
def test_a_failing_rank_shows_the_first_real_error(tiny_recipe, tmp_path, monkeypatch, ranks):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    errors = rlcore("train", tiny_recipe, "parallel.pp=2", ranks=ranks, status=1, cwd=tmp_path).stderr
    assert "error: rank 1 failed" in errors and errors.count("ZeroDivisionError") == 1
    assert "Connection" not in errors
