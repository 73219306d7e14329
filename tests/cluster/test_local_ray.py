"""Starting a local instance on machines that are not like a laptop."""

import errno
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from rlcore.compat.ray_start import reserved_port, starting_node, temporary_folder
from tests.support.ray_clusters import ROOT
from tests.support.runs import environment

SLOW_AGENT = """
import sys, time
if any(word.endswith("dashboard/agent.py") for word in sys.orig_argv[:3]):
    time.sleep(20)  # the raylet's own limit is 15
"""
GROWING = """
from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.config.schema.running import RayConfig
from tests.cluster.test_ray_cluster import Reporter, trainers

with ray_launcher(RayConfig()) as launcher:
    print([len(launcher.start(Reporter, trainers(dp), 1).call_all(Reporter.environment).result()) for dp in (1, 2)])
"""


def run(*words, **variables):
    words = [sys.executable, *map(str, words)]
    return subprocess.run(words, env=environment() | variables, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.faults
@pytest.mark.timeout(600)
def test_a_slow_start_and_then_more_ranks_than_at_first(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENT)
    result = run("-c", GROWING, PYTHONPATH=f"{ROOT}:{tmp_path}")
    assert (result.stdout, result.stderr) == ("[1, 2]\n", "")


@pytest.mark.faults
def test_a_failed_start_is_a_message(tiny_recipe, tmp_path):
    result = run("-m", "rlcore", "train", tiny_recipe, f"run.dir={tmp_path}", RAY_gcs_server_port_wait_time_s="0")
    assert result.returncode == 2 and "Ray did not start" in result.stderr and "Traceback" not in result.stderr


def test_rays_processes_find_the_users_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PYTHONUSERBASE", raising=False)
    monkeypatch.setattr("site.USER_BASE", None)
    (home := tmp_path / "rays").mkdir()
    with starting_node(home):
        found = run("-m", "site", "--user-site").stdout.strip()
    assert found == sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / ".local"})


def test_the_temporary_folder_is_short_and_can_be_locked(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        assert temporary_folder() == Path(short)
        monkeypatch.setenv("RAY_TMPDIR", f"{short}/{'x' * 30}")
        assert not temporary_folder().is_relative_to(short)

        def flock(file, operation):
            if Path(f"/proc/self/fd/{file.fileno()}").readlink().is_relative_to(short):
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setattr("fcntl.flock", flock)
        assert temporary_folder() != Path(short)


def test_a_reserved_port_is_only_for_a_server_that_names_it():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)):
            socket.create_connection(("127.0.0.1", port)).close()
