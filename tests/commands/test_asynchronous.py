"""Whole asynchronous runs on Ray, and explorers as processes of their own."""

import json
import re
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

import pytest
import sqlalchemy as sql

from rlcore.buffer.records import decode_group
from tests.support.processes import endless_run
from tests.support.runs import (
    ASYNCHRONOUS,
    STUCK_SYNC,
    assert_each_prompt_once,
    command,
    environment,
    read_jsonl,
    rlcore,
    saved_steps,
    train_in_pool,
    weights_of,
    without_findings,
)
from tests.support.tool_task import tool_task

TELLS_THE_TRAINERS_PID = """
import os, pathlib

def loss(logprobs, advantages):
    if not (file := pathlib.Path(__file__).with_name("trainer")).exists():
        file.write_text(str(os.getpid()))
    return -logprobs * advantages
"""


def test_a_run_keeps_the_bound_and_its_store_replays_it(cpu_ranks, tiny_recipe, tmp_path):
    """The replay has no engine and no guard, so neither has changed an update."""
    settings = f"{ASYNCHRONOUS} train.steps=13 train.minibatches=2 eval.every=4 buffer.store={tmp_path}/a.jsonl"
    result = rlcore("train", tiny_recipe, *settings.split(), f"run.dir={tmp_path / 'run'}")
    rows = assert_each_prompt_once(tmp_path / "run", steps=13)
    assert without_findings(result.stderr) == "" and max(row["buffer/max_staleness"] for row in rows) == 2
    errors = [row["actor/logprob_error"] for row in rows if "actor/logprob_error" in row]
    assert len(errors) > 1 and 1 < min(errors) <= max(errors) < 1.001 and "eval/heldout/reward" in rows[3]
    assert all(0 <= row[f"time/{side}_wait"] <= row["time/step"] for row in rows for side in ("trainer", "engine"))
    replayed = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "again", f"{settings} run.mode=train")
    assert weights_of(replayed) == weights_of(tmp_path / "run")


@pytest.mark.faults
def test_two_replicas_a_reward_model_and_a_replica_that_is_killed(tiny_recipe, tiny_classifier, tmp_path):
    settings = f"{ASYNCHRONOUS} rollout.replicas=2 reward.model.path={tiny_classifier} checkpoint.every=3 eval.every=4"
    settings += f" buffer.store={tmp_path}/groups.jsonl algorithm.loss={tmp_path}/loss.py:loss"
    (tmp_path / "loss.py").write_text(TELLS_THE_TRAINERS_PID)
    with endless_run(tiny_recipe, tmp_path, *settings.split()) as run:
        while not saved_steps(tmp_path / "run"):
            assert run.process.poll() is None, run.output
            time.sleep(0.05)
        trainer = int((tmp_path / "trainer").read_text())
        next(each for each in map(run.rank, range(3)) if each.pid != trainer).kill()
        while "restart 1 of" not in run.output or saved_steps(tmp_path / "run")[-1] < 12:
            assert run.process.poll() is None, run.output
            time.sleep(0.05)
        run.process.terminate()
        assert run.process.wait(60) == 143 and re.search(r"rank [12] died", run.output), run.output
    steps = saved_steps(tmp_path / "run")[-1] + 3
    rlcore("train", tiny_recipe, *settings.split(), f"train.steps={steps}", f"run.dir={tmp_path / 'run'}")
    rows = assert_each_prompt_once(tmp_path / "run", steps)
    assert all("rollout/reward/model" in row and row.get("actor/logprob_error", 1) < 1.001 for row in rows)
    groups = [record for record in read_jsonl(tmp_path / "groups.jsonl") if "group" in record]
    assert {sample["replica"] for group in groups for sample in group["samples"]} == {0, 1}


@pytest.mark.faults
def test_killed_and_resumed_it_skips_no_prompt_and_repeats_none(tiny_recipe, tmp_path):
    """PPO on a workflow of two turns. First an engine or the trainer dies, and then the controller."""
    settings = f"{ASYNCHRONOUS} {tool_task(tmp_path)} algorithm.name=ppo checkpoint.every=3 eval.sets={{}}".split()
    with endless_run(tiny_recipe, tmp_path, *settings) as run:
        for victim in (run.rank(1), run.process):
            reached = max(saved_steps(tmp_path / "run"), default=0) + 6
            while not (tmp_path / f"run/samples/step_{reached + 2}.jsonl").exists():
                assert run.process.poll() is None, run.output
                time.sleep(0.05)
            run.wait_for_a_step()
            victim.kill()
        assert run.survivors() == [] and "restart 1 of" in run.output
    steps = saved_steps(tmp_path / "run")[-1] + 5
    assert '"open"' in (tmp_path / f"run/checkpoints/step_{steps - 5}/checkpoint.json").read_text()
    rlcore("train", tiny_recipe, *settings, f"train.steps={steps}", f"run.dir={tmp_path / 'run'}")
    rows = assert_each_prompt_once(tmp_path / "run", steps)
    assert all(row["rollout/turns"] == 2 and row.get("actor/logprob_error", 1) < 1.001 for row in rows)


@pytest.mark.faults
def test_the_guard_sees_a_faulty_sync_though_every_batch_is_older(tiny_recipe, tmp_path):
    (tmp_path / "fault.py").write_text(STUCK_SYNC)
    settings = [*ASYNCHRONOUS.split(), f"algorithm.loss={tmp_path}/fault.py:clipped", "optim.lr=1e-2", "train.steps=9"]
    result = rlcore("train", tiny_recipe, *settings, f"run.dir={tmp_path / 'run'}", status=1)
    assert "the engine and the trainer disagree at step" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.faults
def test_two_explorers_and_a_database_that_crashes(postgres, tiny_recipe, tmp_path):
    """Their rewards are slow until the server has crashed under both, so it does so in mid-run."""
    url, steps, slow = postgres.new_database(), 30, tmp_path / "slow"
    slow.touch()
    (tmp_path / "user.py").write_text(
        f"import os, time\ndef reward(response): return time.sleep(0.1 * os.path.exists('{slow}')) or len(response)"
    )
    settings = f"run.mode=explore buffer.store={url} buffer.retries=999 buffer.retry_seconds=0.2 launcher=torchrun"
    settings += f" train.steps={steps} reward.name={tmp_path}/user.py:reward reward.concurrency=1"
    words, logs = command("train", tiny_recipe, *settings.split()), [tmp_path / "a.log", tmp_path / "b.log"]
    with ExitStack() as cleanup:
        explorers = []
        for log in logs:
            output = cleanup.enter_context(log.open("w"))
            own = [*words, f"run.dir={log.with_suffix('')}"]
            explorers.append(subprocess.Popen(own, stdout=output, stderr=output, env=environment()))
            cleanup.callback(explorers[-1].kill)
        for sign, act in [("step 2/", postgres.crash), ("retry 2 of", slow.unlink)]:
            while not all(sign in log.read_text() for log in logs):
                assert [each.poll() for each in explorers] == [None, None], [log.read_text() for log in logs]
                time.sleep(0.05)
            act()
        postgres.start()
        assert [each.wait() for each in explorers] == [0, 0]
    with sql.create_engine(url, poolclass=sql.NullPool).connect() as connection:
        rows = connection.execute(sql.text("SELECT position, record FROM rlcore_groups ORDER BY position")).all()
    groups = [decode_group(json.loads(record)) for _, record in rows]
    stored = Counter(str([sample.trajectory.ids.tolist() for sample in group.samples]) for group in groups)
    samples = [read_jsonl(file) for file in tmp_path.glob("[ab]/samples/*")]
    drawn = [str([each["response_ids"] for each in own[at : at + 4]]) for own in samples for at in range(0, 20, 4)]
    assert stored == dict.fromkeys(drawn, 1) and [position for position, _ in rows] == list(range(1, 10 * steps + 1))
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
