"""What earlier releases have stored still opens. Never write these archives anew; add one for each new format.

format-1 has two finished runs of one step of SFT and two of RL, and their model, rows and reward: PPO with an adaptive
KL coefficient, in fp32 at DP2, and GRPO with LoRA in bf16.

format-2 has checkpoints of format 2 and stores of format 1: an asynchronous run with replay and a JSONL store, saved at
step 3 of 5, and an explorer that has finished two steps into SQLite.

format-2-failures has a finished run of two steps in bf16, its JSONL store and an evaluation's results of format 1. Its
reward raises on some replies, which were then left out, and gives NaN for a part.

format-3 has the same asynchronous run as format-2, with a checkpoint of format 3 and a store of format 2.

origin-1 and origin-2 each have a Hugging Face folder and its conversion, whose rlcore.json has that format. The first
is a Gemma 3 with a vision tower. The second has stacked experts, and unused tensors in two files.

tests/buffer/test_stores.py opens store-format-2.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlcore.cli.main import main
from rlcore.formats.checkpoint import folder_of, open_checkpoint
from rlcore.formats.torch_dist import StoredTensors
from rlcore.monitor.console import print_table
from tests.support.oracle import TOLERANCE
from tests.support.runs import read_jsonl, results_of, train_in_pool
from tests.support.stored import assert_same_bits, tensors_of


def unpacked(name, folder):
    with tarfile.open(Path(__file__).parents[1] / f"frozen/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / name


@pytest.fixture
def stored(tmp_path):
    return unpacked("format-1", tmp_path)


def moved_to(folder):
    paths = {"model.path": "model", "data.path": "rows.jsonl", "reward.name": "reward.py:lowercase"}
    paths |= {"sft.path": "rows.jsonl"} if folder.name == "format-1" else {}
    return " ".join(f"{key}={folder / name}" for key, name in paths.items()) + " run.allow_changes=true parallel.dp=1"


def whole_tensors(folder):
    stored = StoredTensors(folder)
    tensors = {}
    for key, tensor in stored.tensors.items():
        for chunk in tensor.chunks:
            whole = tensors.setdefault(key, torch.full(tensor.shape, torch.nan, dtype=torch.float64))
            whole[tuple(slice(axis.start, axis.stop) for axis in chunk.region)] = chunk.load()
    return tensors


def test_a_run_continues(cpu_ranks, stored):
    train_in_pool(cpu_ranks(1), stored / "ppo/recipe.yaml", stored / "ppo", f"{moved_to(stored)} train.steps=4")
    for row, expected in zip(
        results_of(stored / "ppo")[0], read_jsonl(stored / "ppo_uninterrupted.jsonl"), strict=True
    ):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=TOLERANCE, abs=1e-7)


@pytest.mark.parametrize("name", ["ppo", "lora"])
def test_all_of_a_checkpoint_is_loaded(cpu_ranks, stored, tmp_path, name):
    """A run that starts at its last step only saves what it has loaded."""
    settings = f"{moved_to(stored)} checkpoint.start_from={stored / name}"
    train_in_pool(cpu_ranks(1), stored / name / "recipe.yaml", tmp_path / "again", settings)
    old, new = (open_checkpoint(run / "checkpoints/step_3") for run in (stored / name, tmp_path / "again"))
    assert ({name: new.progress[name] for name in old.progress}, new.roles) == (old.progress, old.roles)
    assert old.fingerprints.items() <= new.fingerprints.items()
    assert "reference" in old.roles
    for role in old.roles:
        ours, theirs = (whole_tensors(folder_of(role, each.folder)) for each in (new, old))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ppo", "lora"])
def test_a_run_exports(stored, tmp_path, name):
    base = ["--base", str(stored / "model")] if name == "lora" else []
    assert main(["convert", "megatron-to-hf", str(stored / name), str(tmp_path / "hf"), *base]) == 0
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path / "hf", stored / name / "final"))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("version", [1, 2])
def test_a_converted_model_converts_back(tmp_path, version):
    stored = unpacked(f"origin-{version}", tmp_path)
    assert json.loads((stored / "megatron/rlcore.json").read_text())["format"] == version
    assert main(["convert", "megatron-to-hf", str(stored / "megatron"), str(tmp_path / "hf")]) == 0
    assert_same_bits(tensors_of(tmp_path / "hf"), tensors_of(stored / "hf"))


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_a_checkpoints_buffer_and_its_store_give_the_next_steps(cpu_ranks, tmp_path, name):
    stored = unpacked(name, tmp_path)
    settings = (
        f"{moved_to(stored)} buffer.store={stored}/groups.jsonl run.mode=train checkpoint.start_from={stored}/async"
    )
    rows = results_of(train_in_pool(cpu_ranks(1), stored / "async/recipe.yaml", tmp_path / "again", settings))[0]
    for row, expected in zip(rows, read_jsonl(stored / "async/metrics.jsonl")[3:], strict=True):
        for name in ("actor/grad_norm", "buffer/replayed", "buffer/position"):
            assert row[name] == pytest.approx(expected[name], rel=TOLERANCE)


def test_an_explorer_continues_and_its_database_trains(cpu_ranks, tmp_path):
    stored = unpacked("format-2", tmp_path)
    settings = f"{moved_to(stored)} buffer.store=sqlite:///{stored}/groups.db train.steps=3"
    train_in_pool(cpu_ranks(1), stored / "explore/recipe.yaml", stored / "explore", settings)
    assert [row["buffer/position"] for row in read_jsonl(stored / "explore/metrics.jsonl")] == [4, 8, 12]
    run = train_in_pool(cpu_ranks(1), stored / "explore/recipe.yaml", tmp_path / "a", f"{settings} run.mode=train")
    first, drawn = (read_jsonl(each / "samples/step_1.jsonl") for each in (run, stored / "explore"))
    assert first == drawn and read_jsonl(run / "metrics.jsonl")[0]["actor/logprob_error"] < 1.001


def test_a_run_whose_failures_were_left_out_resumes_and_its_store_trains(cpu_ranks, tmp_path, capsys):
    stored = unpacked("format-2-failures", tmp_path)
    run, settings = (
        stored / "run",
        f"{moved_to(stored)} buffer.store={stored}/groups.jsonl eval.sets.test.path={stored}/rows.jsonl",
    )
    again = train_in_pool(cpu_ranks(1), run / "recipe.yaml", tmp_path / "again", f"{settings} run.mode=train")
    old, new = ([each["reward"] for each in read_jsonl(folder / "samples/step_1.jsonl")] for folder in (run, again))
    assert new == old and None in old
    best = (run / "best").resolve()
    train_in_pool(cpu_ranks(1), run / "recipe.yaml", run, f"{settings} train.steps=3")
    assert None not in [each["reward"] for each in read_jsonl(run / "samples/step_3.jsonl")]
    assert best.name != (run / "best").resolve().name == "step_3"  # the old scores were too high
    assert main(["convert", "megatron-to-hf", str(run), str(tmp_path / "hf"), "--dtype=float32"]) == 0
    print_table(json.loads((stored / "eval/results.json").read_text())["models"])
    assert "test" in capsys.readouterr().out
