"""`rlcore doctor` on real runs of the tiny model that are made to go wrong."""

import json
import shutil
from contextlib import suppress
from unittest.mock import patch

import pytest

from rlcore.cli.main import main
from rlcore.config.load import load_recipe
from rlcore.core.errors import RunError
from rlcore.run.folder import claim
from rlcore.run.train import train
from rlcore.weights.sharding_manager import ShardingManager
from tests.commands.test_stored_formats import unpacked
from tests.support.runs import STUCK_SYNC, train_in_pool

REWARDS = """
def constant(response): return 0.5
def varied(response): return len(set(response)) / 12
def broken(response): return 1 / 0
def flaky(response): return 1 / (sum(map(ord, response)) % 4)
"""
# A random model seldom ends its reply by itself.
UNLIMITED = "rollout.ignore_eos=true eval.sets={} checkpoint.enabled=false"


def _train_to_its_end(recipe):
    with suppress(RunError), patch.object(ShardingManager, "stream", ShardingManager.stream):
        train(recipe, "tiny")


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, status=0):
        assert main(["doctor", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("settings", "sign", "state", "evidence"),
    [
        ("rollout.max_new_tokens=2 eval.sets={}", "cut_off", "finished", "at rollout.max_new_tokens=2"),
        (f"{UNLIMITED} reward.name=mine.py:constant", "no_signal", "finished", "has the reward 0.5"),
        (
            f"{UNLIMITED} reward.name=mine.py:varied optim.lr=1 train.steps=8",
            "diverged",
            "finished",
            "optim.lr=1 is probably too high",
        ),
        (f"{UNLIMITED} algorithm.loss=stuck.py:clipped", "weight_sync", "failed", "disagree at step 2"),
        (
            f"{UNLIMITED} algorithm.loss=stuck.py:clipped rollout.max_logprob_gap=99",
            "weight_sync",
            "finished",
            "under 1.001",
        ),
        ("reward.name=mine.py:broken", "reward_failures", "failed", "ZeroDivisionError"),
        (f"{UNLIMITED} reward.name=mine.py:flaky", "reward_failures", "finished", "rollout/reward_failures is"),
    ],
)
def test_it_names_the_cause(cpu_ranks, tiny_recipe, tmp_path, doctor, settings, sign, state, evidence):
    (tmp_path / "mine.py").write_text(REWARDS)
    (tmp_path / "stuck.py").write_text(STUCK_SYNC)
    settings = settings.replace("=mine.py", f"={tmp_path}/mine.py").replace("=stuck.py", f"={tmp_path}/stuck.py")
    cpu_ranks(1).run(_train_to_its_end, load_recipe(str(tiny_recipe), [*settings.split(), f"run.dir={tmp_path}/run"]))
    report = json.loads(doctor(tmp_path / "run", "--json").out)
    first = report["findings"][0]
    assert (first["sign"], report["state"]) == (sign, state)
    assert load_recipe(str(tmp_path / "run/recipe.yaml"), first["overrides"]) and first["overrides"]
    text = doctor(tmp_path / "run").out
    assert f"1. {first['title']}" in text and evidence in text


@pytest.fixture(scope="module")
def learned(cpu_ranks, tiny_recipe, tmp_path_factory):
    return train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path_factory.mktemp("learned"), UNLIMITED)


def test_a_mended_run_forgets_its_failure(cpu_ranks, tiny_recipe, tmp_path, doctor):
    (tmp_path / "mine.py").write_text(REWARDS)
    broken = [f"reward.name={tmp_path}/mine.py:broken", f"run.dir={tmp_path}/run"]
    cpu_ranks(1).run(_train_to_its_end, load_recipe(str(tiny_recipe), broken))
    train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", UNLIMITED)
    assert "finished, at step 3 of 3\nNo warning signs." in doctor(tmp_path / "run").out


def test_a_live_run_with_a_half_written_line(learned, tmp_path, doctor):
    run = shutil.copytree(learned, tmp_path / "run")
    (run / "metrics.jsonl").write_bytes((learned / "metrics.jsonl").read_bytes()[:-40])
    with claim(run):
        out, err = doctor(run)
    assert "running, at step 2 of 3" in out and "Speed: the " in out and "is half-written" in err


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", "", "its metrics.jsonl is empty"),
        ("metrics.jsonl", '{"step": 1, "act', "is half-written"),
        ("metrics.jsonl", '[1]\n{"step": "one"}\n{"step": 1, "a": "b"}\n', "3 line(s) of"),
        ("metrics.jsonl", None, "its metrics.jsonl does not exist"),
        ("recipe.yaml", None, "lacks its recipe.yaml"),
        ("run.json", None, "is not a run's folder: it has no run.json"),
        ("run.json", "{}", "is not rlcore's"),
        ("run.json", '{"format": 9}', "upgrade rlcore"),
    ],
)
def test_a_damaged_folder(learned, tmp_path, doctor, file, content, message):
    run = shutil.copytree(learned, tmp_path / "run")
    (run / file).unlink() if content is None else (run / file).write_text(content)
    assert message in doctor(run, status=2).err


def test_a_folder_near_a_run(learned, tmp_path, doctor):
    shutil.copytree(learned, tmp_path / "runs/mine")
    for near in ("runs", "runs/mine/final"):
        assert doctor(tmp_path / near, status=2).err.endswith("runs/mine?\n")
    assert "is not a folder" in doctor(tmp_path / "nowhere", status=2).err


def test_runs_of_earlier_formats(tmp_path, doctor):
    assert "finished, at step 3 of 3" in doctor(unpacked("format-1", tmp_path) / "ppo").out
    assert "finished, at step 2 of 2" in doctor(unpacked("format-2", tmp_path) / "explore").out
