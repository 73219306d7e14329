import json
import os
import socket
import time

import pytest

from rlcore.core.errors import UserError
from rlcore.run.folder import RunFolder, claim, default_path
from tests.support.records import run_log, scored_group
from tests.support.runs import read_jsonl


def test_a_folder_is_claimed_by_one_at_a_time(tmp_path):
    with claim(tmp_path):
        with pytest.raises(UserError, match="already in use"), claim(tmp_path):
            pass
        assert RunFolder(tmp_path).state == "running"
        with run_log(tmp_path) as log:
            log.write_metrics(1, {"a": float("nan")})
    assert RunFolder(tmp_path).state == "stopped"
    with claim(tmp_path):
        assert read_jsonl(tmp_path / "metrics.jsonl") == [{"step": 1, "a": None}]


def test_a_run_on_another_machine_is_known_by_its_heartbeat(tmp_path, monkeypatch):
    """The lock is free here, as it is on a file system whose locks only their own machine sees."""
    monkeypatch.setattr("rlcore.run.holder.HEARTBEAT_SECONDS", 0.01)
    with claim(tmp_path) as folder:
        (tmp_path / "metrics.jsonl").touch()
        os.utime(lock := tmp_path / ".lock", (0, 0))
        while not folder.holder.last_seen:
            time.sleep(0.01)
        assert str(folder.holder) == f"process {os.getpid()} on {socket.gethostname()}"
        signature = json.loads(lock.read_text())
    assert folder.holder is None
    lock.write_text(json.dumps(signature))
    assert folder.state == "stopped"  # on its own machine, the lock tells at once
    lock.write_text(json.dumps(signature | {"host": "elsewhere"}))
    assert folder.state == "running"
    os.utime(lock, (time.time() - 61,) * 2)
    assert (folder.state, folder.holder.host) == ("stopped", "elsewhere")


def test_a_run_without_results_frees_its_folder(tmp_path):
    with claim(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_damaged_tensorboard_events_do_not_block_a_resume(tmp_path, capsys):
    with run_log(tmp_path) as log:
        log.write_metrics(1, {"a": 1})
    (file,) = tmp_path.glob("tensorboard/*")
    file.write_bytes(file.read_bytes()[:12] + b"\xff" * 8 + file.read_bytes()[20:])
    with run_log(tmp_path, resumed_at=1) as log:
        log.write_metrics(2, {"a": 2})
    assert "is damaged" in capsys.readouterr().err and len(read_jsonl(tmp_path / "metrics.jsonl")) == 2


def test_default_folders(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert default_path("a") != default_path("a")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    assert str(default_path("a")) == "runs/a-77"


@pytest.mark.parametrize(("groups", "saved"), [(32, 256), (33, 256), (3, 24)])
def test_samples_are_capped(tmp_path, groups, saved):
    with run_log(tmp_path) as log:
        log.write_samples(1, [scored_group(draw, [0] * 8) for draw in range(groups)], decode=str)
    assert len(read_jsonl(tmp_path / "samples/step_1.jsonl")) == saved
