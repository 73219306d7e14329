"""Naming a frozen rank, and keeping a one-node run on loopback. The watchdog's ticks are shortened."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.runs import environment

RANK = """
import ctypes, os, signal, sys
from rlcore.cluster.watchdog import Watchdog
watchdog = Watchdog(rank=3, tick_seconds=0.02)
watchdog.listen("127.0.0.1")
"""


@pytest.mark.parametrize(
    ("work", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", -signal.SIGKILL, "error: rank 3, process"),
        ("import itertools; sum(itertools.repeat(1, 10**9))", 0, ""),  # it holds the GIL
        ("import time; time.sleep(2)", 0, ""),
    ],
    ids=["stopped", "computing", "waiting"],
)
def test_only_a_frozen_rank_is_named_and_ended(work, status, message):
    result = subprocess.run([sys.executable, "-c", RANK + work], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr[: len(message) or None]) == (status, message)


@pytest.mark.cold
def test_torchrun_on_one_node_listens_on_loopback_only(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import sys, torch.distributed as d\nd.init_process_group('gloo')\nprint('in', flush=True)\nsys.stdin.read()"
    )
    words = [sys.executable, "-m", "rlcore.cluster.torchrun", "--nproc-per-node=1", str(tmp_path / "rank.py")]
    with psutil.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as job:
        assert job.stdout.readline() == b"in\n"
        sockets = [each for process in [job, *job.children(recursive=True)] for each in process.net_connections("tcp")]
        job.stdin.close()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
