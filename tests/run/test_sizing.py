"""Where a run's size of a micro-batch comes from, and what the user is told."""

import json
import os
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml

from rlcore.cluster.placement import Devices
from rlcore.cluster.ray_nodes import common_to
from rlcore.config.load import load_recipe
from rlcore.core.host_memory import host_memory
from rlcore.core.machine import Machine
from rlcore.core.stop import StopRequest
from rlcore.run.resolve import place_models, resolve_run
from rlcore.run.sizing import KEY, recorded_size, warn_of_host_memory, warn_of_long_samples
from tests.commands.test_stored_formats import moved_to, unpacked
from tests.support.runs import results_of, rlcore, train_in_pool
from tools.shapes import SHAPES


def launcher(memory_gib, kind="cuda"):
    devices = Devices(kind, (1,) if kind == "cuda" else None)
    return SimpleNamespace(name="ray", devices=devices, machine=Machine(kind, memory_bytes=int(memory_gib * 2**30)))


@pytest.fixture
def placed(tiny_recipe, tiny_model, tmp_path):
    """Qwen3-0.6B, without its weights."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(SHAPES["qwen3_600m"]))

    def on(memory_gib, settings="", kind="cuda", recorded=None):
        overrides = [f"model.path={folder}", "model.dtype=bfloat16", "rollout.engine=builtin", *settings.split()]
        recipe = load_recipe(str(tiny_recipe), overrides)
        return place_models(recipe, ["policy"], launcher(memory_gib, kind), recorded_size=recorded)

    return on


def size_of(placed):
    return placed.recipe.train.max_tokens_per_microbatch


def size_in(folder):
    return yaml.safe_load((folder / "recipe.yaml").read_text())["train"]["max_tokens_per_microbatch"]


def test_the_size_goes_into_the_recipe_and_the_first_lines(placed, capsys):
    assert 30_000 < size_of(own := placed(80)) < 60_000
    assert f"tokens  up to {size_of(own):,} in a micro-batch, sized for 80.0 GiB per GPU" in own.summary
    assert not capsys.readouterr().err


def test_a_stated_size_wins_and_gets_a_warning_if_it_cannot_fit(placed, capsys):
    assert size_of(own := placed(24, f"{KEY}=100", recorded=4096)) == 100
    assert "as the recipe states" in "".join(own.summary) and not capsys.readouterr().err
    assert size_of(placed(24, f"{KEY}=50000")) == 50_000
    assert f"{KEY}=50000 may run out of memory" in capsys.readouterr().err


def test_a_recorded_size_stays_while_it_fits(placed, capsys):
    first = size_of(placed(80))
    for memory, settings in [(80, ""), (79, ""), (141, ""), (24, "train.recompute=true")]:
        assert size_of(own := placed(memory, settings, recorded=first)) == first
        assert "as in the checkpoint" in "".join(own.summary)
    assert not capsys.readouterr().err
    assert size_of(placed(40, recorded=first)) == size_of(placed(40)) < first
    assert f"To keep the old size, set {KEY}={first}" in capsys.readouterr().err


def test_a_sample_that_cannot_fit_gets_a_warning_with_remedies(placed, capsys):
    warn_of_long_samples(placed(24).capacity, 2000)
    warn_of_long_samples(placed(24, "train.recompute=true").capacity, 20_000)
    assert not capsys.readouterr().err
    warn_of_long_samples(placed(24).capacity, 20_000)
    message = " ".join(capsys.readouterr().err.split())
    assert "20,000 tokens take about" in message and "train.recompute=true" in message


def test_too_little_host_memory_gets_a_warning(placed, capsys):
    capacity, node = placed(80, "optim.offload=true").capacity, launcher(80)
    for host_gib, warns in [(8, False), (6, True)]:  # 12 bytes for each of 0.6 billion parameters
        node.machine = Machine("cuda", host_bytes=host_gib * 2**30)
        warn_of_host_memory(capacity, node)
        assert ("up to 6.7 go to optim.offload." in " ".join(capsys.readouterr().err.split())) == warns


@pytest.mark.parametrize("recipe", ["tiny_recipe", "supervised_recipe"])
def test_a_run_judges_the_longest_sample_of_its_data(request, recipe, tmp_path, capsys):
    loaded = load_recipe(str(request.getfixturevalue(recipe)), [])
    for memory, warns in [(8, False), (1e-4, True)]:
        with resolve_run(loaded, tmp_path, StopRequest(), launcher(memory, "cpu")):
            assert ("the longest sample may run out of memory" in capsys.readouterr().err) == warns


def test_ranks_on_cpus_share_the_hosts_memory(placed):
    one, two = (placed(64, f"parallel.dp={ranks}", "cpu") for ranks in (1, 2))
    assert 1024 < size_of(two) < size_of(one) / 2
    assert 2 * two.capacity.peak(size_of(two)) < 0.61 * 64 * 2**30


def test_a_cluster_counts_as_its_smallest_node():
    machines = {name: Machine("cuda", memory_bytes=size) for name, size in [("a", 80), ("b", 40), ("c", 80)]}
    assert common_to(machines).memory_bytes == 40


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max"}),
        ("4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, limits):
    (tmp_path / "own").write_text(membership)
    assert host_memory(tmp_path, tmp_path / "own") == host_memory(tmp_path, tmp_path / "absent") > 2**30
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert host_memory(tmp_path, tmp_path / "own") == 1000


def test_only_a_checkpoint_records_a_size(tiny_recipe, tmp_path):
    def record(folder, tokens):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "recipe.yaml").write_text(f"train: {{max_tokens_per_microbatch: {tokens}}}")

    def found(run, *overrides):
        return recorded_size(load_recipe(str(tiny_recipe), overrides), tmp_path / run)

    record(tmp_path / "old", 1)
    assert found("old") is None, "a run that failed before its first checkpoint is sized anew"
    for step, tokens in [(9, 90), (10, 100), (11, "[damaged")]:
        record(tmp_path / f"old/checkpoints/step_{step}", tokens)
    assert found("old") == found("new", f"checkpoint.start_from={tmp_path}/old") == 100
    assert found("new", branch := f"checkpoint.start_from={tmp_path}/old/checkpoints/step_9") == 90
    record(tmp_path / "new/checkpoints/step_12", 120)
    assert found("new", branch) == 120


def test_a_resume_without_the_key_equals_a_run_that_never_stopped(cpu_ranks, tiny_recipe, tmp_path):
    def run(name, settings):
        return train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / name, f"eval.sets={{}} {settings}")

    whole = run("whole", f"train.steps=3 {KEY}=60")
    run("parts", f"train.steps=1 {KEY}=60")
    assert size_in(parts := run("parts", "train.steps=3")) == 60
    assert results_of(parts)[0] == results_of(whole)[0]


def test_a_run_of_the_last_release_keeps_its_size(cpu_ranks, tmp_path):
    run = (stored := unpacked("format-1", tmp_path)) / "ppo"
    train_in_pool(cpu_ranks(1), run / "recipe.yaml", run, f"{moved_to(stored)} train.steps=4 {KEY}=null")
    assert size_in(run / "checkpoints/step_5") == 4096


def test_without_a_compiler_the_run_says_so_and_sizes_for_the_plain_forms(tiny_recipe, tmp_path):
    settings = [str(tiny_recipe), "train.steps=1", f"{KEY}=null", f"run.dir={tmp_path}/run"]
    with patch.dict(os.environ, CXX="no-such-compiler"):
        printed = rlcore("train", *settings, ranks=1).stdout
    assert "not rlcore's fused ones, because the compiler no-such-compiler is not installed" in printed
    assert size_in(tmp_path / "run") == 4096
