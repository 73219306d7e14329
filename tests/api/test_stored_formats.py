"""What earlier releases have stored still opens. Never write these archives anew; add one for each new format.

format-1 has two finished runs of one step of SFT and two of RL, and their model, rows and reward: PPO with an adaptive
KL coefficient, in fp32 at DP2, and GRPO with LoRA in bf16.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlcore.cli.main import main
from rlcore.formats.checkpoint import folder_of, open_checkpoint
from rlcore.formats.torch_dist import StoredTensors
from tests.support.oracle import TOLERANCE
from tests.support.runs import read_jsonl, results_of, train_in_pool


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "format-1"


def moved_to(folder):
    paths = {"model.path": "model", "data.path": "rows.jsonl", "sft.path": "rows.jsonl"}
    paths["reward.name"] = "reward.py:lowercase"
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
    assert (new.progress, new.fingerprints, new.roles) == (old.progress, old.fingerprints, old.roles)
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
