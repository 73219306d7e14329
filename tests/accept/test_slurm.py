"""launch/slurm.sh under a real Slurm of one node, in a network namespace with no route out."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.programs import new_network_namespace, program
from tests.support.runs import environment, read_jsonl, saved_steps

pytestmark = [pytest.mark.accept, pytest.mark.timeout(600)]
LAUNCH = Path(__file__).parents[2] / "launch"
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoAddrCache
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SchedulerParameters=sched_interval=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """Runs one of its commands."""
    controller, daemon = program("slurmctld"), program("slurmd")
    name, config = new_network_namespace(), tmp_path / "slurm.conf"
    config.write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=tmp_path))
    config.with_name("cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # which makes no cgroup until one is needed
    (tmp_path / "spool").mkdir()
    variables = environment() | {
        "SLURM_CONF": str(config),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def run(*words):
        inside = ["ip", "netns", "exec", name, *map(str, words)]
        return subprocess.run(inside, env=variables, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    def end_its_processes():
        for pid in subprocess.check_output(["ip", "netns", "pids", name]).split():
            psutil.Process(int(pid)).kill()

    with ExitStack() as cleanup:
        cleanup.callback(subprocess.run, ["ip", "netns", "delete", name])
        cleanup.callback(end_its_processes)
        run("ip", "link", "set", "lo", "up")
        run("ip", "address", "add", "10.77.0.1/24", "dev", "lo")  # Slurm resolves no name without one
        run(controller, "-L", tmp_path / "slurmctld.log")
        run(daemon, "-L", tmp_path / "slurmd.log")
        yield run


def wait_until(condition, folder):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, [file.read_text()[-3000:] for file in folder.glob("slurm*.[lo][ou][gt]")]
        time.sleep(1)


@pytest.mark.parametrize("script", ["torchrun.sh", "ray.sh"])
def test_a_job_requeues_itself_and_saves_when_it_is_cancelled(slurm, tiny_recipe, tmp_path, script):
    settings = ["train.steps=100000", "checkpoint.every=0", "eval.every=0", "run.margin_minutes=1.3"]
    job = slurm(
        "sbatch", "--parsable", "--time=2", LAUNCH / "slurm.sh", LAUNCH / script, tiny_recipe, *settings
    ).strip()
    run, output = tmp_path / f"runs/tiny-{job}", tmp_path / f"slurm-{job}.out"
    wait_until(lambda: saved_steps(run), tmp_path)
    (first,) = saved_steps(run)
    wait_until((run / f"samples/step_{first + 3}.jsonl").exists, tmp_path)
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "--noheader"), tmp_path)
    steps = [row["step"] for row in read_jsonl(run / "metrics.jsonl")]
    assert steps == list(range(len(steps))) and saved_steps(run) == [first, steps[-1]], output.read_text()[-3000:]
    assert output.read_text().count("the time limit is reached") == 1
    assert f"resume  after step {first}," in output.read_text()
