"""Whole runs of the tiny model: in a pool, or through the real command."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest

from rlcore.checkpoints.saving import Checkpoints
from rlcore.cluster.launch import serve
from rlcore.config.load import load_recipe
from rlcore.core.stop import Stopped
from rlcore.core.torchrun import hosts_controller
from rlcore.data.order import Order
from rlcore.run.train import train
from tests.support import fork_server
from tests.support.oracle import TOLERANCE, assert_close, load, token_logprobs
from tests.support.programs import program

ASYNCHRONOUS = "rollout.placement=separate rollout.max_staleness=2"
# As the file of algorithm.loss, which the ranks import: the engines keep getting the first weights.
STUCK_SYNC = """
from rlcore.algorithms.policy_losses import clipped
from rlcore.weights.sharding_manager import ShardingManager

stream, first = ShardingManager.stream, {}
ShardingManager.stream = lambda self, read: stream(self, lambda piece: first.setdefault(piece, read(piece).clone()))
"""
REWARD = """
def lowercase(response):
    return sum(letter.islower() for letter in response.replace("<", " <").split(" <")[0]) / 12
"""


def write_recipe(folder, model, **changes):
    """Seven training rows of unequal length, and thirteen for evaluation."""
    for name, count in {"train": 7, "heldout": 13}.items():
        rows = [{"prompt": f"{name} {number} " + "xyz" * (number * 5 % 7), "answer": number} for number in range(count)]
        write_jsonl(folder / f"{name}.jsonl", rows)
    (folder / "reward.py").write_text(REWARD)
    recipe = {
        "model": {"path": str(model), "dtype": "float32"},
        "parallel": {"threads": 1},
        "data": {"path": str(folder / "train.jsonl")},
        "reward": {"name": f"{folder / 'reward.py'}:lowercase"},
        "algorithm": {"group_size": 4},
        "rollout": {"max_new_tokens": 12, "engine": "builtin"},
        "train": {"steps": 3, "prompts_per_step": 5},
        "optim": {"lr": 1e-3},
        "eval": {"sets": {"heldout": {"path": str(folder / "heldout.jsonl")}}},
    }
    recipe = {name: block | changes.get(name, {}) for name, block in recipe.items()}
    (folder / "tiny.yaml").write_text(json.dumps(recipe))
    return folder / "tiny.yaml"


def write_supervised_recipe(folder, model):
    """Rows for both sft and dpo: the right reply is a word in lower case."""
    for name, count in {"train": 7, "heldout": 5}.items():
        replies = [("ab" * (1 + number % 3), "AB" * (1 + number % 4)) for number in range(count)]
        rows = [
            {"prompt": f"{name} {len(good)}" + "!" * number, "response": good, "chosen": good, "rejected": bad}
            for number, (good, bad) in enumerate(replies)
        ]
        write_jsonl(folder / f"{name}.jsonl", rows)
    recipe = {
        "model": {"path": str(model), "dtype": "float32"},
        "parallel": {"threads": 1},
        "data": {"path": str(folder / "train.jsonl")},
        "algorithm": {"name": "sft"},
        "train": {"steps": 3, "prompts_per_step": 5},
        "optim": {"lr": 1e-3},
        "eval": {"sets": {"heldout": {"path": str(folder / "heldout.jsonl")}}},
    }
    (folder / "tiny.yaml").write_text(json.dumps(recipe))
    return folder / "tiny.yaml"


def write_jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def as_under_torchrun(function, *arguments):
    return function(*arguments) if hosts_controller() else serve()


def train_in_pool(pool, recipe, run_dir, overrides=""):
    pool.run(as_under_torchrun, train, load_recipe(str(recipe), [*overrides.split(), f"run.dir={run_dir}"]), "tiny")
    return run_dir


def command(*arguments, ranks=None):
    """`rlcore ARGUMENTS`, under torchrun if `ranks` is given."""
    torchrun = ["-m", "rlcore.cluster.torchrun", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks else []), "-m", "rlcore", *map(str, arguments)]


def environment(gpus=False):
    """In the main suite, a command that is started with it is forked from a process that has done the imports."""
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    if gpus:
        return variables
    return variables | {"CUDA_VISIBLE_DEVICES": ""} | (fork_server.variables() if fork_server.is_wanted else {})


def rlcore(*arguments, ranks=None, status=0, gpus=False, cwd=None, prefix=()):
    words = [*prefix, *command(*arguments, ranks=ranks)]
    result = subprocess.run(words, capture_output=True, text=True, env=environment(gpus), cwd=cwd)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def without_findings(stderr):
    """A random model's replies are cut off, and a run rightly says so."""
    return re.sub(r"(?m)^warning: .*, since step \d+\n(  .*\n)+", "", stderr)


def traced():
    """A prefix for a command, which logs where it sends anything."""
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    return [program("strace"), "-f", "--seccomp-bpf", "-e", calls, "-o", "network.log"]


def contacted_addresses(folder):
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (folder / "network.log").read_text())
    return {"loopback" if address in ("127.0.0.1", "::1", "::ffff:127.0.0.1") else address for address in addresses}


def assert_in_sync(run, model, temperature=1.0, steps=3):
    rows = [row for row in read_jsonl(run / "metrics.jsonl") if row["step"]]
    assert len(rows) == steps and all(1 < row["actor/logprob_error"] < 1.001 for row in rows)
    samples = read_jsonl(run / f"samples/step_{steps}.jsonl")
    assert max(token for sample in samples for token in sample["response_ids"]) < 101
    assert len({sample["response"] for sample in read_jsonl(run / "samples/step_1.jsonl")}) > 15
    start, end = (
        token_logprobs(load(folder), samples[0]["prompt_ids"], samples[0]["response_ids"], temperature)[0]
        for folder in (model, run / "final")
    )
    assert (start - end).abs().mean() > 0.1, "stale weights would not have shown"


def assert_same_run(actual, expected):
    rows, expected_rows = read_jsonl(actual / "metrics.jsonl"), read_jsonl(expected / "metrics.jsonl")
    for row, expected_row in zip(rows, expected_rows, strict=True):
        results = {name: value for name, value in expected_row.items() if not name.startswith(("time/", "perf/"))}
        assert {name: row[name] for name in results} == pytest.approx(results, rel=TOLERANCE, abs=1e-7)
        if row["step"]:
            samples = [read_jsonl(run / f"samples/step_{row['step']}.jsonl") for run in (actual, expected)]
            # A reward model's scores are fp32 outputs like the metrics; all else in a sample is exact.
            rewards = [[sample.pop("reward") or 0 for sample in own] for own in samples]
            assert samples[0] == samples[1]
            assert_close(*rewards, "the rewards")
            assert "rollout/reward" not in row or row["actor/logprob_error"] < 1.001


def results_of(run):
    """All that two runs share if they are the same bit for bit."""
    rows = read_jsonl(run / "metrics.jsonl")
    metrics = [{name: row[name] for name in row if not name.startswith(("time/", "perf/"))} for row in rows]
    files = [file for folder in ("final", "samples") for file in (run / folder).rglob("*") if file.is_file()]
    assert run / "final/model.safetensors" in files
    return metrics, {file.relative_to(run): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def weights_of(run):
    return hashlib.sha256((run / "final/model.safetensors").read_bytes()).hexdigest()


def assert_each_prompt_once(run, steps):
    """For `ASYNCHRONOUS`. Draws are numbered through the epochs, and each has the row that the seed gives it."""
    rows = [row for row in read_jsonl(run / "metrics.jsonl") if row["step"]]
    assert [row["step"] for row in rows] == list(range(1, steps + 1))
    tasks, samples = read_jsonl(Path(load_recipe(str(run / "recipe.yaml")).data.path)), []
    for row in rows:
        samples += (own := read_jsonl(run / f"samples/step_{row['step']}.jsonl"))
        versions = [version for each in own for version in each.get("response_versions", []) if version >= 0]
        assert row["step"] - 1 - min(versions, default=row["step"] - 1) == row["buffer/max_staleness"] <= 2
    assert Counter(each["group"] for each in samples) == dict.fromkeys(range(5 * steps), 4)
    assert all(tasks[Order(len(tasks), 0).row_at(each["group"])]["prompt"] in each["prompt"] for each in samples)
    return rows


def stop_in_pool(pool, recipe, run_dir, overrides, after):
    """The controller gets SIGTERM when it has begun the step that follows step `after`."""
    loaded = load_recipe(str(recipe), [*overrides.split(), f"run.dir={run_dir}"])
    pool.run(as_under_torchrun, _train_until, loaded, after)
    return run_dir


def _train_until(recipe, after):
    real, file = Checkpoints.commit_if_written, Path(recipe.run.dir, "metrics.jsonl")

    def commit_if_written(self):
        if any(row["step"] == after for row in (read_jsonl(file) if file.exists() else [])):
            signal.raise_signal(signal.SIGTERM)
        real(self)

    with patch.object(Checkpoints, "commit_if_written", commit_if_written), pytest.raises(Stopped, match=f"{after}$"):
        train(recipe, "tiny")


def saved_steps(run):
    return sorted(int(folder.name.removeprefix("step_")) for folder in run.glob("checkpoints/step_*"))
