"""Jobs across two network namespaces with no route out, through the scripts in launch/."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.programs import new_network_namespace
from tests.support.runs import assert_same_run, environment, read_jsonl, saved_steps, train_in_pool

LAUNCH = Path(__file__).parents[2] / "launch"
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


@pytest.fixture(scope="module")
def hosts():
    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    with ExitStack() as cleanup:
        names = []
        for _ in ADDRESSES:
            names.append(new_network_namespace())
            cleanup.callback(ip, f"netns delete {names[-1]}")
        ip(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield names


def processes_on(host):
    def listed():
        return subprocess.run(["ip", "netns", "pids", host], capture_output=True, check=True).stdout.split()

    deadline = time.monotonic() + 15
    while listed() and time.monotonic() < deadline:
        time.sleep(0.5)
    return listed()


def launch(hosts, script, folder, *arguments, hidden=None, meanwhile=lambda processes: None, own_head=ADDRESSES[0]):
    """One rank on each host. The second does not see the folder `hidden`. Returns each one's status and output.

    The first host knows itself as `own_head`.
    """
    settings = {"NODES": "2", "HEAD": f"{ADDRESSES[0]}:6400", "RANKS_PER_NODE": "1", "HOME": str(folder)}
    settings["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    processes, logs = [], [folder / f"host{rank}.log" for rank in range(2)]
    try:
        for rank, (host, log) in enumerate(zip(hosts, logs, strict=True)):
            hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden] if hidden and rank else []
            with log.open("w") as output:
                words = ["ip", "netns", "exec", host, *hide, LAUNCH / script, *arguments]
                variables = environment() | settings | {"NODE_RANK": str(rank)}
                variables |= {} if rank else {"HEAD": f"{own_head}:6400"}
                processes.append(subprocess.Popen(words, env=variables, stdout=output, stderr=output))
        meanwhile(processes)
        statuses = [process.wait(150) for process in processes]
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    return statuses, "".join(log.read_text() for log in logs)


@pytest.mark.parametrize(
    ("script", "override"),
    [
        ("torchrun.sh", "parallel.pp=2"),
        ("ray.sh", "parallel.dp=2"),
        ("ray.sh", "rollout.placement=separate"),
    ],
)
def test_two_hosts_match_one(hosts, cpu_ranks, tiny_recipe, tmp_path, script, override):
    # Only the first host sees the recipe, the data and the reward file.
    statuses, output = launch(
        hosts, script, tmp_path, tiny_recipe, override, f"run.dir={tmp_path / 'run'}", hidden=tiny_recipe.parent
    )
    assert statuses == [0, 0], output
    assert [processes_on(host) for host in hosts] == [[], []]
    assert_same_run(tmp_path / "run", train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "one_host"))


@pytest.mark.accept
def test_routes_come_from_a_first_host_that_knows_itself_by_loopback(hosts, tiny_recipe, family_model, tmp_path):
    settings = [f"model.path={family_model('qwen3_moe')}", "parallel.cp=2", "rollout.replay_routing=true"]
    run = tmp_path / "run"
    statuses, output = launch(
        hosts, "torchrun.sh", tmp_path, tiny_recipe, *settings, f"run.dir={run}", own_head="127.0.0.1"
    )
    assert statuses == [0, 0], output
    assert {row["actor/replayed_ratio"] for row in read_jsonl(run / "metrics.jsonl") if row["step"]} == {1}


def once_it_has_saved(run, action):
    def meanwhile(processes):
        while not saved_steps(run):
            assert processes[0].poll() is None
            time.sleep(0.05)
        action(processes)

    return meanwhile


def ranks_on(host):
    pids = subprocess.check_output(["ip", "netns", "pids", host]).split()
    return [
        each for each in map(psutil.Process, map(int, pids)) if "RankActor" in each.name() or "RANK" in each.environ()
    ]


@pytest.mark.accept
@pytest.mark.parametrize("script", ["torchrun.sh", "ray.sh"])
def test_a_rank_dies_on_the_other_host(hosts, cpu_ranks, tiny_recipe, tmp_path, script):
    run, settings = tmp_path / "run", ["train.steps=8", "checkpoint.every=2"]
    kill = once_it_has_saved(run, lambda _: ranks_on(hosts[1])[0].kill())
    statuses, output = launch(
        hosts, script, tmp_path, tiny_recipe, *settings, "parallel.dp=2", f"run.dir={run}", meanwhile=kill
    )
    assert statuses == [0, 0] and "resume  after step" in output, output
    assert [processes_on(host) for host in hosts] == [[], []]
    assert_same_run(run, train_in_pool(cpu_ranks(2), tiny_recipe, tmp_path / "one_host", " ".join(settings)))


@pytest.mark.accept
@pytest.mark.parametrize(("script", "signalled"), [("torchrun.sh", [1]), ("torchrun.sh", [0, 1]), ("ray.sh", [1, 0])])
def test_sigterm_saves(hosts, tiny_recipe, tmp_path, script, signalled):
    run, settings = tmp_path / "run", ["train.steps=1000", "checkpoint.every=2", "parallel.dp=2"]
    stop = once_it_has_saved(run, lambda processes: [processes[node].terminate() for node in signalled])
    _, output = launch(hosts, script, tmp_path, tiny_recipe, *settings, f"run.dir={run}", meanwhile=stop)
    last = read_jsonl(run / "metrics.jsonl")[-1]["step"]
    assert saved_steps(run)[-1] == last and f"continues from step {last}" in output, output
    assert [processes_on(host) for host in hosts] == [[], []]


@pytest.mark.faults
def test_a_node_that_does_not_see_the_run_folder(hosts, tiny_recipe, tmp_path):
    (folder := tmp_path / "local").mkdir()
    statuses, output = launch(hosts, "torchrun.sh", tmp_path, tiny_recipe, f"run.dir={folder}", hidden=folder)
    assert statuses == [1, 1] and f"does not see {folder}" in output
    assert "the node of rank 1 has stopped" in output


@pytest.mark.faults
def test_more_ranks_than_the_cluster_has_room_for(hosts, tiny_recipe, tmp_path):
    statuses, output = launch(hosts, "ray.sh", tmp_path, tiny_recipe, "parallel.pp=3", f"run.dir={tmp_path / 'run'}")
    assert statuses[0] == 2 and "needs 3 CPU(s), and there are 2" in output
