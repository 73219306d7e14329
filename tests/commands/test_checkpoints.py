"""Which checkpoints stay, what opens them, and what is refused."""

import json
import os
import shutil
import subprocess
import threading
from unittest.mock import patch

import pytest
import torch

from rlcore.checkpoints import verifying
from rlcore.cli.main import main
from rlcore.cluster.ray_launcher import RayLauncher
from rlcore.config.load import load_recipe
from rlcore.core.errors import RunError, UserError
from rlcore.formats.checkpoint import open_checkpoint
from rlcore.run.folder import claim
from rlcore.run.train import train
from rlcore.trainer import state as state_writer
from rlcore.trainer.optimizer import Optimizer
from tests.support import oracle, stock_megatron, tiny
from tests.support.runs import as_under_torchrun, read_jsonl, results_of, saved_steps, stop_in_pool, train_in_pool

QUICK = "rollout.max_new_tokens=4 eval.sets={}"


@pytest.fixture(scope="module")
def finished(cpu_ranks, tiny_recipe, tmp_path_factory):
    return train_in_pool(cpu_ranks(2), tiny_recipe, tmp_path_factory.mktemp("done"), f"{QUICK} checkpoint.every=1")


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.fixture
def refusal(run, monkeypatch):
    """It comes before any worker starts, and changes nothing."""
    monkeypatch.setattr(RayLauncher, "start", lambda *_: pytest.fail("workers were started"))

    def message(overrides=""):
        before, settings = contents(run), ["train.steps=4", f"run.dir={run}", *overrides.split()]
        with pytest.raises(UserError) as error:
            train(load_recipe(str(run / "recipe.yaml"), settings), "tiny")
        assert contents(run) == before
        return str(error.value)

    return message


def failure_of(recipe, run_dir, overrides):
    with pytest.raises(RunError) as error:
        train(load_recipe(str(recipe), [*overrides.split(), f"run.dir={run_dir}"]), "tiny")
    return str(error.value)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_the_newest_stay(finished):
    assert sorted(folder.name for folder in finished.glob("checkpoints/*")) == ["step_2", "step_3"]


@pytest.mark.parametrize(("mode", "pick"), [("auto", min), ("max", max)])
def test_the_best_stays_too(cpu_ranks, supervised_recipe, tmp_path, mode, pick):
    best = f"checkpoint.best=eval/heldout/loss checkpoint.best_mode={mode} checkpoint.keep=1 checkpoint.overlap=true"
    settings = f"{best} eval.every=1 train.steps=5 optim.lr=0.3 optim.warmup_steps=5 optim.clip_grad=null"
    stop_in_pool(cpu_ranks(1), supervised_recipe, tmp_path, settings, after=3)
    rows = read_jsonl(train_in_pool(cpu_ranks(1), supervised_recipe, tmp_path, settings) / "metrics.jsonl")
    step = pick(rows[1:], key=lambda row: row["eval/heldout/loss"])["step"]
    assert (tmp_path / "best").resolve().name == f"step_{step}" and saved_steps(tmp_path) == sorted({step, 5})
    assert step < 5 or mode == "max"


def _write_only_after_the_next_update(recipe):
    updates, write, step = threading.Semaphore(0), state_writer.write_data_file, Optimizer.step

    def late(folder, *arguments):
        assert all(updates.acquire(timeout=60) for _ in range(1 if (folder.parent / "step_1").exists() else 2))
        updates.release()
        return write(folder, *arguments)

    def counted(self, lr):
        norm = step(self, lr)
        updates.release()
        return norm

    with patch.object(state_writer, "write_data_file", late), patch.object(Optimizer, "step", counted):
        train(recipe, "tiny")


def test_an_overlapped_save_holds_the_step_at_which_it_began(cpu_ranks, tiny_recipe, tmp_path):
    settings = f"{QUICK} train.steps=2 checkpoint.every=1"
    plain = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "plain", settings)
    overlapped = [*settings.split(), "checkpoint.overlap=true", f"run.dir={tmp_path / 'late'}"]
    cpu_ranks(1).run(_write_only_after_the_next_update, load_recipe(str(tiny_recipe), overlapped))
    ours, theirs = (each / "checkpoints/step_1/__0_0.distcp" for each in (tmp_path / "late", plain))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_finished_run_is_left_alone(run, capsys):
    before = contents(run)
    train(load_recipe(str(run / "recipe.yaml"), [f"run.dir={run}"]), "tiny")
    assert "This run is finished" in capsys.readouterr().out and contents(run) == before


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optim.lr=0.5 algorithm.group_size=2", "algorithm.group_size: 4 -> 2\n  optim.lr: 0.001 -> 0.5\nTo resume"),
        ("model.lora.rank=2 run.allow_changes=true", "does not fit this recipe:\n  model.lora.rank: 0 -> 2"),
        ("algorithm.name=ppo run.allow_changes=true", "it has no critic"),
        ("train.steps=2", "is past train.steps=2"),
        ("train.steps=3 optim.lr=0.5 run.allow_changes=true", "the changes would have no effect"),
        ("checkpoint.start_from=elsewhere", "begins a new run"),
        ("checkpoint.keep=1", "would delete checkpoints"),
        ("checkpoint.best=reward", "needs an evaluation"),
    ],
)
def test_a_recipe_that_is_another_experiment(refusal, overrides, expected):
    assert expected in refusal(overrides)


def test_other_content_at_the_same_paths(cpu_ranks, tiny_recipe, tmp_path):
    rows, model = shutil.copy(tiny_recipe.with_name("train.jsonl"), tmp_path), tiny.save_model(tmp_path / "model")
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{QUICK} data.path={rows} model.path={model}")
    tiny.save_model(model, seed=1)
    (tmp_path / "train.jsonl").write_text(tiny_recipe.with_name("train.jsonl").read_text().replace("train 3", "t"))
    with pytest.raises(UserError, match=r"data.path: the same path.*\n  model.path: the same path"):
        train(load_recipe(str(run / "recipe.yaml"), [f"run.dir={run}", "train.steps=4"]), "tiny")


def test_a_model_and_data_that_have_only_moved(run, tiny_recipe, tiny_model, tmp_path, capsys):
    rows, model = (
        shutil.copy(tiny_recipe.with_name("train.jsonl"), tmp_path),
        shutil.copytree(tiny_model, tmp_path / "m"),
    )
    train(load_recipe(str(run / "recipe.yaml"), [f"run.dir={run}", f"data.path={rows}", f"model.path={model}"]), "tiny")
    assert "This run is finished" in capsys.readouterr().out


def test_an_older_checkpoint_does_not_replace_a_later_final(refusal, run):
    shutil.rmtree(run / "checkpoints/step_3")
    assert "is past train.steps=2; set it to 3 or more" in refusal("train.steps=2")


def test_a_checkpoint_as_the_model_of_a_new_run(cpu_ranks, run, tiny_recipe, tmp_path):
    settings = f"{QUICK} train.steps=1 model.path="
    ours = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "ours", f"{settings}{run / 'checkpoints/step_3'}")
    assert results_of(ours) == results_of(
        train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "hf", f"{settings}{run / 'final'}")
    )
    flip_a_bit(run / "checkpoints/step_3/__1_0.distcp")
    with pytest.raises(UserError, match=r"model\.path: .* does not match its checksum"):
        train(load_recipe(str(ours / "recipe.yaml"), [f"run.dir={tmp_path / 'no'}"]), "tiny")


def test_checkpoints_without_their_run(refusal, run):
    (run / "run.json").unlink()
    assert "set checkpoint.start_from=" in refusal()


def test_changes_that_are_meant(cpu_ranks, run):
    train_in_pool(
        cpu_ranks(1), run / "recipe.yaml", run, "parallel.dp=1 train.steps=4 optim.lr=0.5 run.allow_changes=true"
    )
    assert [row["actor/lr"] for row in read_jsonl(run / "metrics.jsonl")] == [1e-3, 1e-3, 1e-3, 0.5]
    assert load_recipe(str(run / "recipe_until_step_3.yaml")).optim.lr == 1e-3
    assert not load_recipe(str(run / "recipe.yaml")).run.allow_changes


def test_a_live_run_folder(refusal, run):
    with claim(run):
        assert f"already in use by process {os.getpid()}" in refusal()


@pytest.mark.parametrize("is_large", [False, True], ids=["hashed by the controller", "hashed by the ranks"])
def test_a_damaged_checkpoint_is_set_aside(cpu_ranks, finished, run, is_large):
    flip_a_bit(run / "checkpoints/step_3/__1_0.distcp")
    damaged = (run / "checkpoints/step_3/__1_0.distcp").read_bytes()
    warnings = cpu_ranks(2).run(as_under_torchrun, _warnings_of, run, is_large)[0]
    assert "step_3/__1_0.distcp does not match its checksum" in warnings[0] and "computed again" in warnings[1]
    assert next(run.glob("checkpoints/damaged-step_3-*/__1_0.distcp")).read_bytes() == damaged
    assert results_of(run) == results_of(finished) and open_checkpoint(run / "checkpoints/step_3").step == 3


def _warnings_of(run, is_large):
    with (
        patch("rlcore.run.resume.warn") as warn,
        patch.object(verifying, "MOST_BYTES_HERE", 0 if is_large else 2**30),
        patch.object(verifying, "hash_here", wraps=verifying.hash_here) as here,
    ):
        train(load_recipe(str(run / "recipe.yaml"), [f"run.dir={run}"]), "tiny")
    assert here.called != is_large
    return [call.args[0] for call in warn.call_args_list]


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda file: file.write_bytes(b"")])
def test_damage_to_any_file_is_named(finished, tmp_path, damage):
    for name in sorted(os.listdir(finished / "checkpoints/step_3")):  # noqa: PTH208
        copy = shutil.copytree(finished / "checkpoints/step_3", tmp_path / f"without {name}")
        damage(copy / name)
        with pytest.raises(UserError, match=f"/{name} (does not match its checksum|is missing)"):
            open_checkpoint(copy)


def test_when_all_are_damaged_the_run_does_not_start_over(refusal, run):
    for file in run.glob("checkpoints/*/.metadata"):
        flip_a_bit(file)
    assert "every checkpoint" in refusal()


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step_3/checkpoint.json"])
def test_a_newer_format(refusal, run, name):
    (run / name).write_text(json.dumps({"format": 9}))
    assert "format 9" in (message := refusal()) and "upgrade" in message


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "none", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(("overlap", "free_kib"), [(False, 900), (True, 900), (False, 0)])
def test_a_full_disk(cpu_ranks, tiny_recipe, tmp_path, small_disk, overlap, free_kib):
    settings, run = f"{QUICK} checkpoint.every=1 checkpoint.keep=1 checkpoint.overlap={overlap}", small_disk / "run"
    whole = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "whole", settings)
    stop_in_pool(cpu_ranks(1), tiny_recipe, run, settings, after=1)
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 1024 * free_kib))
    (message,) = cpu_ranks(1).run(failure_of, tiny_recipe, run, settings)
    assert "was not written: No space left on device" in message
    assert "checkpoints/step_1 is intact" in message
    assert os.listdir(run / "checkpoints") == ["step_1"]  # noqa: PTH208
    (small_disk / "filler").unlink()
    assert results_of(train_in_pool(cpu_ranks(1), tiny_recipe, run, settings)) == results_of(whole)


def exported(source, destination, *options):
    assert main(["convert", "megatron-to-hf", str(source), str(destination), *options]) == 0
    return (destination / "model.safetensors").read_bytes()


def test_exporting_a_run_or_a_checkpoint(run, tmp_path, capsys):
    assert exported(run, tmp_path / "newest") == (run / "final/model.safetensors").read_bytes()
    older = exported(run / "checkpoints/step_2", tmp_path / "older")
    flip_a_bit(run / "checkpoints/step_3/__0_0.distcp")
    assert exported(run, tmp_path / "intact") == older != (run / "final/model.safetensors").read_bytes()
    assert "step_3 is damaged and is skipped" in capsys.readouterr().err and saved_steps(run) == [2, 3]
    assert main(["convert", "megatron-to-hf", str(run / "checkpoints/step_3"), str(tmp_path / "no")]) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_exporting_lora(cpu_ranks, tiny_recipe, tmp_path, dtype):
    settings = f"{QUICK} train.steps=1 model.lora.rank=2 model.dtype={dtype}"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    assert exported(run, tmp_path / "hf") == (run / "final/model.safetensors").read_bytes()
    ours, theirs = (each / "adapter/adapter_model.safetensors" for each in (tmp_path / "hf", run / "final"))
    assert ours.read_bytes() == theirs.read_bytes()
    other = tiny.save_model(tmp_path / "other", seed=1)
    assert main(["convert", "megatron-to-hf", str(run), str(tmp_path / "no"), "--base", str(other)]) == 2


def test_stock_megatron_loads_a_checkpoint(cpu_ranks, finished):
    model, ids = oracle.load(finished / "final"), list(range(3, 90, 4))
    for logits in cpu_ranks(2).run(stock_megatron.logits, finished / "checkpoints/step_3", model.config, 2, ids):
        oracle.assert_close(logits, model(torch.tensor([ids])).logits[0].detach(), "the logits")


def _run_out_of_memory(recipe, run_dir):
    with patch.object(Optimizer, "zero_gradients", lambda self: torch.empty(2**50)):
        return failure_of(recipe, run_dir, QUICK)


def test_running_out_of_memory_names_the_keys(cpu_ranks, tiny_recipe, tmp_path):
    (message,) = cpu_ranks(1).run(_run_out_of_memory, tiny_recipe, tmp_path)
    cpu_ranks(1).close()
    assert "ran out of memory in the update phase; lower train.max_tokens_per_microbatch" in message
