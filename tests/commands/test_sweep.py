import json
import re
import signal
import subprocess
import time
from collections import Counter

import pytest

from rlcore.cli.main import main
from rlcore.commands.sweep.run import _path, _trials
from rlcore.commands.sweep.space import Space
from rlcore.commands.sweep.trials import folder_name
from tests.support.runs import command, environment, read_jsonl, rlcore

REWARD = """
import os, pathlib, time

def scaled(response, factor):
    if factor < 0:
        os.kill(os.getppid(), 9)
    while factor == 2 and pathlib.Path("hold").exists():
        pathlib.Path("held").touch()
        time.sleep(0.1)
    return factor + len(response) / 1000
"""


@pytest.fixture
def words(tiny_recipe, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    return ["sweep", tiny_recipe, "launcher=torchrun", "reward.name=mine.py:scaled", "eval.sets={}", "train.steps=2"]


def trials_in(folder):
    (marker,) = folder.glob("runs/tiny-sweep-*/sweep.json")
    return {marker.parent / name: record for name, record in json.loads(marker.read_text())["trials"].items()}


@pytest.mark.faults
def test_an_interrupted_sweep_goes_on_without_repeating_a_trial(words, tmp_path):
    words += ["reward.args.factor=1,2", "train.seed=0,1"]
    (tmp_path / "hold").touch()
    first = ["env", "--default-signal=INT", *command(*words)]
    with subprocess.Popen(first, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, text=True) as sweep:
        while not (tmp_path / "held").exists():
            assert sweep.poll() is None
            time.sleep(0.1)
        sweep.send_signal(signal.SIGINT)
        assert "not begun" in sweep.stdout.read() and sweep.wait() == 130
    (tmp_path / "hold").unlink()
    trials = trials_in(tmp_path)
    assert [record["state"] for record in trials.values()] == ["finished", "finished", "stopped"]
    written = {file: file.stat().st_mtime_ns for run in list(trials)[:2] for file in run.rglob("*")}

    output = rlcore(*words, cwd=tmp_path).stdout
    assert re.findall(r"trial +(\d) of 4", output) == ["3", "4"]
    assert written == {file: file.stat().st_mtime_ns for file in written}
    trials = trials_in(tmp_path)
    for run, record in trials.items():
        rewards = [row["rollout/reward"] for row in read_jsonl(run / "metrics.jsonl")]
        assert len(rewards) == 2 and record["value"] == pytest.approx(sum(rewards) / 2)
    ranked = sorted(trials.values(), key=lambda record: record["rank"])
    assert [record["values"]["reward.args.factor"] for record in ranked] == list("2211")

    output = rlcore(*words, "--goal", "min", cwd=tmp_path).stdout
    assert "\ntrial" not in output and re.search(r"The lowest is .*/factor-1_seed", output)
    assert "did you mean actor/entropy?" in rlcore(*words, "--metric=actor/entrop", cwd=tmp_path, status=2).stderr
    folder = f"run.dir={next(iter(trials)).parent}"
    assert "optim.lr: 0.001 -> 0.5" in rlcore(*words, folder, "optim.lr=0.5", cwd=tmp_path, status=2).stderr
    assert "is past train.steps=1" in rlcore(*words, folder, "train.steps=1", cwd=tmp_path, status=2).stderr
    (tmp_path / "mine.py").write_text(REWARD + "# changed")
    result = rlcore(*words[:-1], "train.seed=1", folder, cwd=tmp_path)
    assert "2 trials, of which 2 are finished" in result.stdout and "mine.py changed after" in result.stderr
    more = rlcore(*words[:-1], "train.seed=1,7", folder, cwd=tmp_path, status=2)
    assert "to go on, add run.allow_changes=true" in more.stderr


@pytest.mark.faults
def test_a_trial_that_is_killed_does_not_stop_the_rest(words, tmp_path):
    result = rlcore(*words, "reward.args.factor=-1,1", cwd=tmp_path, status=1)
    assert [record["state"] for record in trials_in(tmp_path).values()] == ["failed", "finished"]
    assert "ended by signal 9" in result.stdout and "1 of 2 trials have failed" in result.stderr


def test_the_last_trial_is_checked_against_the_model_before_the_first_starts(tiny_recipe, tmp_path):
    error = rlcore("sweep", tiny_recipe, "parallel.tp=1,3", cwd=tmp_path, status=2).stderr
    assert "the trial parallel.tp=3: parallel.tp=3 does not divide" in error and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optim.lrr=1,2", "did you mean optim.lr?"),
        ("optim.lr=1", "nothing is swept"),
        ("optim.lr", "is not an override"),
        ("optim.lr=1,", "has an empty value"),
        ("optim.lr=[1,2]", "without brackets"),
        ("optim.lr=1,fast", "the trial optim.lr=fast: optim.lr='fast' must be a finite number"),
        ("optim.lr=1e-3,0.001", "have the same recipe"),
        ("optim.lr=1,2|optim.lr=3", "is given twice"),
        ("optim.betas=0.9,0.99", "takes a list"),
        ("data.system_prompt=Think, then answer.", "may be one text or several"),
        ("run.dir=a,b", "the sweep's one folder"),
        ("experiment=lora,smok", "did you mean smoke?"),
        ("optim.lr=1..2", "add --trials N"),
        ("optim.lr=2..1|--trials=2", "must be below its second"),
        ("optim.lr=0..1:log|--trials=2", "must lie above 0"),
        ("optim.lr=1..2:ln|--trials=2", "LOW..HIGH:log"),
        ("optim.lr=1..inf|--trials=2", "not a valid range"),
        ("optim.lr=1..|--trials=2", "is not a range"),
        ("optim.lr=uniform(1,2)|--trials=2", "LOW..HIGH"),
        ("train.steps=1..2.5|--trials=2", "takes whole numbers"),
        ("algorithm.clip_low=0.1..1|--trials=2", "must be below 1"),
        ("train.seed=1..3|--trials=4", "more than the 3 different"),
        ("train.seed=1..9999|--trials=1001", "at most 1,000 trials"),
        ("train.seed=1,2|--metric=reward", "such as eval/heldout/reward"),
        ("train.seed=1,2|--metric=eval/test/reward", "the sets are heldout"),
        ("train.seed=1,2|run.dir=/", "files that are not a sweep's"),
    ],
)
def test_bad_input(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["sweep", "quickstart", *arguments.split("|")]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_swept_database_keeps_its_password_out_of_names_and_records():
    space = Space.of(["buffer.store=postgresql://me:secret@host/a,postgresql://me:secret@host/b"])
    for trial in _trials("quickstart", space, space.choices(None, 0)):
        assert (
            "secret" not in trial.label + folder_name(trial.choice) and trial.recipe.buffer.store.password == "secret"
        )


def test_commas_inside_a_value():
    space = Space.of(["optim.betas=[0.9,0.95],[0.8, 0.9]", r"data.system_prompt=Hi\, you,it's {", 'rollout.stop=[","]'])
    choices = space.choices(None, 0)
    assert len(choices) == 4 and choices[3]["data.system_prompt"] == "it's {"
    assert space.overrides(choices[0]) == ["optim.betas=[0.9,0.95]", "data.system_prompt=Hi, you", 'rollout.stop=[","]']


def test_random_draws_cover_their_ranges_and_repeat():
    space = Space.of(["optim.lr=1e-6..1e-2:log", "train.seed=1..3", "optim.eps=0.9991..0.9992", "algorithm.name=a,b"])
    choices = space.choices(600, seed=0)
    assert choices[:5] == space.choices(5, seed=0) != space.choices(5, seed=1)
    rates = [float(each["optim.lr"]) for each in choices]
    assert 1e-6 <= min(rates) <= max(rates) <= 1e-2 and 260 < sum(rate < 1e-4 for rate in rates) < 340
    seeds = Counter(each["train.seed"] for each in choices)
    assert set(seeds) == set("123") and min(seeds.values()) > 160
    assert len({each["optim.eps"] for each in choices}) > 50


def test_allowing_changes_keeps_the_default_folder():
    def folder(*fixed):
        space = Space.of(["optim.lr=1e-5,2e-5", *fixed])
        return _path("quickstart", space, _trials("quickstart", space, space.choices(None, 0))[0].recipe)

    assert folder("run.allow_changes=true") == folder() != folder("train.steps=3")
