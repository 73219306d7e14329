"""Models and data sets from a stand-in for the Hub: revisions, the commits that a run keeps to, and errors."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import rlcore
from rlcore.cli.main import main
from rlcore.config.load import load_recipe
from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError
from rlcore.data.sources import read_rows
from rlcore.formats.hf_folder import fetch
from rlcore.run.model_files import read_models
from rlcore.run.resolve import with_commits
from tests.support.hub import push, running_hub
from tests.support.runs import environment, write_jsonl
from tests.support.stored import tensors_of, with_tensors

CARD = "---\nconfigs:\n- config_name: default\n  data_files: [{split: train, path: train.jsonl}]\n---\n"


def push_rows(root, name, word, branch="main"):
    (folder := root / "upload").mkdir(exist_ok=True)
    (folder / "README.md").write_text(CARD)
    write_jsonl(folder / "train.jsonl", [{"prompt": f"{word} {n}", "response": word, "answer": n} for n in range(5)])
    return push(root, f"datasets/{name}", folder, branch)


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_model):
    """The libraries read HF_ENDPOINT on import, so in this process their settings are replaced."""
    import datasets

    with running_hub(root := tmp_path / "hub") as endpoint:
        for name in ("me/tiny", "me/gated"):
            push(root, name, tiny_model)
            push_rows(root, name, "old")
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": tmp_path / "cache"}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        settings = {"HF_ENDPOINT": endpoint, "HF_DATASETS_CACHE": tmp_path / "sets", "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setenv("HF_TOKEN", "of-the-test")
        yield root


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def first_prompt(path, revision=None):
    return next(iter(read_rows(DataConfig(path=path, revision=revision), "data")))[1]["prompt"]


def read_policy(path, revision=None):
    recipe = load_recipe("quickstart", [f"model.path={path}", f"model.revision={revision or 'null'}"])
    return read_models(recipe, ["policy"])["policy"]


@pytest.mark.parametrize("read", [read_policy, first_prompt])
@pytest.mark.parametrize(
    ("path", "revision", "cause"),
    [
        ("me/gated", None, r"it is gated; ask for access at http\S+/me/gated, and then run `hf auth login`"),
        ("me/tniy", None, "there is no such (model|data set), or it is private; check the name"),
        ("me/tiny", "v9", "it has no branch, tag or commit v9"),
        ("me/forbidden", None, "403 This token may not read it; check your token"),
        ("me/tiny", None, "HF_HUB_OFFLINE is set, and the cache lacks it"),
    ],
)
def test_an_error_names_its_cause(hub, monkeypatch, read, path, revision, cause):
    if "OFFLINE" in cause:
        go_offline(monkeypatch)
    with pytest.raises(UserError, match=rf"^(model|data)\.path: {path} .*{cause}"):
        read(path, revision)


def test_the_shards_that_the_index_names_are_fetched(hub, tiny_model, tmp_path):
    push(hub, "me/sharded", with_tensors(tiny_model, tmp_path / "sharded", tensors_of(tiny_model)))
    assert tensors_of(fetch("me/sharded", weights=True)).keys() == tensors_of(tiny_model).keys()


def test_a_revision_of_what_is_not_on_the_hub_is_refused(tiny_model):
    for read, path in [(read_policy, tiny_model), (first_prompt, "builtin:ages")]:
        with pytest.raises(UserError, match=r"revision[ =]v1 has no effect"):
            read(str(path), "v1")
    with pytest.raises(UserError, match=r"critic\.revision=v1 has no effect"):
        load_recipe("quickstart_ppo", ["critic.revision=v1"])


def test_each_model_and_set_has_its_own_revision(hub, tiny_model):
    models = {branch: push(hub, "me/tiny", tiny_model, branch) for branch in ("main", "critic", "judge")}
    sets = {branch: push_rows(hub, "me/tiny", branch, branch) for branch in ("mixed", "heldout", "warm")}
    keys = {
        "critic": "critic",
        "reward.model": "judge",
        "data.sets.a": "mixed",
        "eval.sets.b": "heldout",
        "sft": "warm",
    }
    overrides = [f"{key}.{each}" for key, branch in keys.items() for each in ("path=me/tiny", f"revision={branch}")]
    recipe = load_recipe("quickstart_ppo", ["model.path=me/tiny", "data.path=null", "sft.steps=1", *overrides])
    assert set(with_commits(recipe, ["policy", "critic", "reward"]).run.commits) == {
        *(f"me/tiny@{branch}={commit}" for branch, commit in models.items()),
        *(f"datasets/me/tiny@{branch}={commit}" for branch, commit in sets.items()),
    }


def test_offline_a_data_set_is_taken_at_its_commit_or_not_at_all(hub, monkeypatch):
    old, new, uncached = (push_rows(hub, "me/tiny", word, word) for word in ("first", "second", "third"))
    assert [first_prompt("me/tiny", revision) for revision in ("first", new)] == ["first 0", "second 0"]
    go_offline(monkeypatch)
    assert [first_prompt("me/tiny", revision) for revision in (old, "first", new)] == ["first 0"] * 2 + ["second 0"]
    with pytest.raises(UserError, match=f"the cache lacks its revision {uncached}"):
        first_prompt("me/tiny", uncached)


def outlive_a_push(folder, model):
    """In a process with HF_ENDPOINT set."""
    root, run = Path(folder, "hub"), Path(folder, "run")
    first = push(root, "me/tiny", model)
    push_rows(root, "me/rows", "old")
    recipe = {"model": {"path": "me/tiny", "dtype": "float32", "lora": {"rank": 2}}, "data": {"path": "me/rows"}}
    recipe |= {"algorithm": {"name": "sft"}, "launcher": "torchrun", "run": {"dir": str(run)}}
    recipe |= {"eval": {"metric": "loss", "sets": {"same": {"path": "me/rows"}}}, "train": {"prompts_per_step": 2}}
    rlcore.train(recipe, ["train.steps=1"])

    def evaluate_start(output):
        words = ["eval", str(run), "--checkpoint=start", f"--output={folder}/{output}"]
        assert not main(words)
        return json.loads(Path(folder, output, "results.json").read_text())["models"]

    before = evaluate_start("before")
    weights = shutil.copytree(model, Path(folder, "newer")) / "model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights)
    newer = push(root, "me/tiny", weights.parent)
    push_rows(root, "me/rows", "new")
    shutil.rmtree(constants.HF_HUB_CACHE)

    rlcore.train(recipe, ["train.steps=2"])
    assert evaluate_start("after") == before
    assert not main(["convert", "megatron-to-hf", str(run), f"{folder}/exported"])
    for export in (run / "final", Path(folder, "exported")):
        assert json.loads((export / "adapter/adapter_config.json").read_text())["revision"] == first
    rlcore.train(recipe, ["train.steps=3", f"model.revision={first}"])  # another name for the same weights
    with pytest.raises(UserError, match=f"model.revision: {first} -> {newer}, which gives other weights"):
        rlcore.train(recipe, ["train.steps=4", f"model.revision={newer}"])


@pytest.mark.faults
def test_a_resume_an_evaluation_and_an_export_outlive_a_push(tmp_path, tiny_model):
    program = (
        f"from tests.commands.test_hub import outlive_a_push as call; call({str(tmp_path)!r}, {str(tiny_model)!r})"
    )
    with running_hub(tmp_path / "hub") as endpoint:
        variables = {name: value for name, value in environment().items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        words, root = [sys.executable, "-c", program], Path(__file__).parents[2]
        result = subprocess.run(words, env=variables, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
