"""How launch/slurm.sh finds its first node. Slurm and the resolver are shell scripts here."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "launch/slurm.sh"
PROGRAMS = {
    "scontrol": 'if [ "$2" = hostnames ]; then echo "$3"; else echo "NodeName=$3 NodeAddr=$3-ib Version=1"; fi',
    "getent": "case $2 in known) echo 10.0.0.1;; alias-ib) echo 10.0.0.2;; own) echo 127.0.1.1;; *) exit 2;; esac",
    "srun": 'echo "HEAD=$HEAD"',
}


@pytest.mark.parametrize(
    ("node", "variables", "status", "output"),
    [
        ("known", {}, 0, "HEAD=10.0.0.1:20007\n"),
        ("alias", {}, 0, "HEAD=10.0.0.2:20007\n"),
        ("own", {}, 0, "HEAD=own:20007\n"),
        ("unknown", {"HEAD": "10.0.0.3:1"}, 0, "HEAD=10.0.0.3:1\n"),
        ("unknown", {"SLURM_JOB_NUM_NODES": "1"}, 0, "HEAD=\n"),
        ("unknown", {}, 1, "error: the first node's name, unknown, does not resolve; set HEAD"),
    ],
)
def test_the_first_nodes_address(tmp_path, node, variables, status, output):
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": node, "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_END_TIME": "1"}
    variables = job | variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([SCRIPT, "launch/torchrun.sh", "mine.yaml"], env=variables, capture_output=True, text=True)
    assert result.returncode == status and (result.stdout + result.stderr).startswith(output)
