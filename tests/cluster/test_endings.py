"""However a run ends, it says why and leaves no process behind."""

import os
import re
import signal
import time
from unittest.mock import ANY

import pytest

from tests.support.processes import endless_run
from tests.support.runs import read_jsonl, rlcore, saved_steps

pytestmark = pytest.mark.faults
LAUNCHERS = pytest.mark.parametrize("ranks", [None, 2], ids=["ray", "torchrun"])

# Python runs this file in every process of the job, so one rank fails while its peer waits in a collective.
FAULT = """
import sys

class Injector:
    def find_spec(self, name, *_):
        if name == "rlcore.engines.builtin.engine":
            import torch.distributed, rlcore.trainer.optimizer
            if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
                rlcore.trainer.optimizer.Optimizer.zero_gradients = lambda self: 1 / 0

sys.meta_path.insert(0, Injector())
"""


def assert_saved_its_last_step(run):
    last = read_jsonl(run.folder / "run/metrics.jsonl")[-1]["step"]
    assert saved_steps(run.folder / "run") == [last] and f"continues from step {last}\n" in run.output
    assert run.survivors() == [] and "rlcore/" not in run.output


@LAUNCHERS
def test_ctrl_c_saves(tiny_recipe, tmp_path, ranks):
    with endless_run(tiny_recipe, tmp_path, "parallel.pp=2", ranks=ranks) as run:
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(60) == (1 if ranks else 130)
        assert_saved_its_last_step(run)


def test_sigterm_to_every_process_saves(tiny_recipe, tmp_path):
    """As a scheduler sends it."""
    with endless_run(tiny_recipe, tmp_path) as run:
        for process in [run.process, *run.descendants]:
            process.terminate()
        assert run.process.wait(60) == 143
        assert_saved_its_last_step(run)


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_rank(tiny_recipe, tmp_path):
    with endless_run(tiny_recipe, tmp_path) as run:
        run.rank(0).suspend()
        os.killpg(run.process.pid, signal.SIGINT)
        while "stopping after a save" not in run.output:
            time.sleep(0.1)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(60) == 130
        assert run.survivors() == [] and saved_steps(tmp_path / "run") == []


def test_the_time_limit_saves_and_asks_for_a_requeue_instead_of_a_restart(tiny_recipe, tmp_path, monkeypatch):
    """The clock jumps at step 2, so that no speed is assumed."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\ntime.time = lambda real=time.time: real() + 7200 * os.path.exists('run/samples/step_2.jsonl')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    monkeypatch.setenv("RLCORE_REQUEUE_FILE", str(tmp_path / "requeue"))
    monkeypatch.setenv("PET_MAX_RESTARTS", "3")
    result = rlcore("train", tiny_recipe, "run.dir=run", ranks=1, status=1, cwd=tmp_path)
    assert result.stderr.count("the time limit is reached") == 1 == result.stdout.count("method ")
    assert saved_steps(tmp_path / "run") == [2] and (tmp_path / "requeue").exists()


def test_torchrun_does_not_retry_a_mistake(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("PET_MAX_RESTARTS", "3")
    assert rlcore("train", tiny_recipe, "optim.lr=-1", ranks=1, status=1, cwd=tmp_path).stderr.count("error: ") == 1


@pytest.mark.parametrize(("ranks", "stopped"), [(None, 1), (2, 1), (2, 0)], ids=["ray", "torchrun", "torchrun-rank-0"])
def test_a_stopped_rank_is_named(tiny_recipe, tmp_path, ranks, stopped):
    deadlines = [f"run.deadline.{phase}=8" for phase in ("rollout", "forward", "update", "weight_sync")]
    with endless_run(tiny_recipe, tmp_path, "parallel.pp=2", "run.max_restarts=0", *deadlines, ranks=ranks) as run:
        (victim := run.rank(stopped)).suspend()
        assert run.process.wait(90) == 1
        assert run.survivors() == []
        assert "phase within run.deadline." in run.output
        named = re.findall(r"rank (\d), process (\d+) on .*, gives no stack", run.output)
        assert named == [(str(stopped) if ranks else ANY, str(victim.pid))]


@LAUNCHERS
def test_a_failing_rank_shows_the_first_real_error(tiny_recipe, tmp_path, monkeypatch, ranks):
    """Ray tries again, as often as it may."""
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = "parallel.pp=2", "run.max_restarts=1"
    errors = rlcore("train", tiny_recipe, *settings, ranks=ranks, status=1, cwd=tmp_path).stderr
    assert "error: rank 1 failed" in errors and errors.count("ZeroDivisionError") == (1 if ranks else 2)
    assert "Connection" not in errors
