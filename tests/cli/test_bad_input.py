"""A user's mistake ends with status 2 and a short message, before any worker starts or any folder is made."""

import json
import re
import shutil
import socket
import subprocess
import sys

import pytest

from rlcore.cli.main import main
from rlcore.cluster.ray_launcher import RayLauncher
from tests.support import tiny
from tests.support.runs import rlcore


@pytest.fixture
def error_of(tiny_recipe, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(RayLauncher, "start", lambda *_: pytest.fail("workers were started"))

    def run(*overrides):
        assert main(["train", str(tiny_recipe), *overrides]) == 2
        assert not (tmp_path / "runs").exists()
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "did you mean optim.lr?"),
        ("train.steps=few", "train.steps='few' must be a whole number"),
        ("parallel.tp=3", "parallel.tp=3 does not divide this model's 8 attention heads; use 1, 2, 4 or 8"),
        ("rollout.max_staleness=1", "rollout.max_staleness=1 needs rollout.placement=separate"),
        ("buffer.capacity=4", "buffer.capacity=4 cannot hold one batch: train.prompts_per_step is 5 groups"),
        ("buffer.store=groups.db", "must be a .jsonl file or a database URL"),
        ("buffer.priority=linear", "did you mean linear_decay?"),
        ("buffer.reuse_cooldown=1", "needs a buffer.priority"),
        ("buffer={priority: linear_decay, reuse_cooldown: 1}", "needs buffer.max_age"),
        ("buffer={priority: linear_decay, reuse_cooldown: 2, max_age: 2}", "too old when it returns"),
        ("buffer={priority: linear_decay, reuse_cooldown: 0, max_age: 2, new_per_step: 5}", "none would be replayed"),
        ("buffer={priority: linear_decay, new_per_step: 2}", "no group is used twice"),
        ("buffer={priority: linear_decay, args: {decay: x}}", "buffer.args.decay='x' must be a number"),
        ("buffer.max_age=2", "has no effect: no group is replayed"),
        ("buffer={store: a.jsonl, retries: 2}", "has no effect: buffer.store is not a database"),
        ("run.mode=explore", "run.mode=explore needs buffer.store"),
        ("data.table=rows", "is not a database URL"),
        ("data.path=rows.db", "is a database; write sqlite:///"),
        ("model.kernels=apex", "model.kernels=apex cannot be used"),
        ("run.profile_steps=[4]", "the run ends at step 3"),
        ("parallel.ep=2", "parallel.ep=2 has no effect: this model has no experts"),
        ("train.load_balancing_coef=0.01", "has no effect: this model has no experts"),
        ("model.lora.alpha=8", "has no effect: model.lora.rank is 0"),
        ("model.lora={rank: 8, targets: [query]}", "query matches no linear layer"),
        ("model.config_overrides.head_dimm=5", "head_dimm is not a field of llama; did you mean head_dim?"),
        ("model.config_overrides.num_hidden_layers=4", "holds the tensor model.layers.4."),
        ("model.chat_template=chatml", "is not a Jinja template, nor a file"),
        ("model.chat_template={% for %}", "model.chat_template fails on a simple chat"),
        ("model.families.llama=nowhere.py:declare", "model.families.llama: there is no file"),
        ("model.path=./nowhere", "is not a folder"),
        ("model.path=~nobody-at-all/m", "is not a folder"),
        ("reward.name=~nobody-at-all/m.py:f", "there is no file"),
        ("model.path=.", "cannot read"),
        ("data.path=nowhere.jsonl", "nowhere.jsonl cannot be read: No such file"),
        ("data.path=.", "is a folder; name a file, or a pattern"),
        ("data.path=builtin:ages", "did you mean builtin:ages-train?"),
        ("eval.sets.heldout.prompt_key=question", "heldout.jsonl, line 1 has no column 'question'"),
        ("data.max_prompt_tokens=20", "train.jsonl, line 2: the prompt has 29 tokens"),
        ("rollout.max_new_tokens=1024", "exceed the model's context of 1024"),
        ("rollout.kv_cache_gib=0.00001", "cannot hold the longest prompt"),
        ("reward.name=exakt", "did you mean exact?"),
        ("reward.name=nowhere.py:f", "there is no file"),
        ("reward.args.scale=2", "unexpected keyword argument 'scale'"),
        ("ray.address=somewhere", "must be HOST:PORT or auto"),
        ("rollout.engine=vllm", "rollout.engine=vllm needs vLLM"),
        ("run.dir=/dev/null/run", "cannot be written"),
    ],
)
def test_override(error_of, override, message):
    assert message in error_of(override)


def test_a_tokenizers_code_runs_only_when_it_is_trusted(error_of, tiny_model, tmp_path, monkeypatch):
    folder, ran = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "ran"
    (folder / "mine.py").write_text(f"open({str(ran)!r}, 'w').close()\nraise RuntimeError('it ran')\n")
    settings = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [None, "mine.Mine"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tiny.edit_config(folder, model_type="mine")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    overrides = [f"model.path={folder}", "model.families.mine=rlcore.families.llama:declare_llama"]
    assert "add model.trust_remote_code=true" in error_of(*overrides) and not ran.exists()
    assert "it ran" in error_of(*overrides, "model.trust_remote_code=true") and ran.exists()


def test_unsupported_model(error_of, tiny_model, tmp_path):
    folder = tiny.edit_config(shutil.copytree(tiny_model, tmp_path / "model"), model_type="made_up")
    assert "config.json: model_type='made_up' is not supported" in error_of(f"model.path={folder}")


def test_a_model_without_its_tokenizer(error_of, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "*.jinja"))
    assert "tokenizer" in error_of("model.path=model")


def test_a_critic_with_another_tokenizer(error_of, tmp_path, capsys):
    tiny.save_tokenizer(tiny.save_classifier(tmp_path / "critic"), tokens=[*tiny.TOKENS[:5], *tiny.TOKENS[:4:-1]])
    capsys.readouterr()
    error = error_of("algorithm.name=ppo", "critic.path=critic")
    assert "another tokenizer than the policy" in error and r"'\n' is token 5 of the policy, and is 100 in" in error


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"num_labels": 2}, "reward.model.path=side", "reward.model.path: .* a classifier with 2 labels"),
        ({"max_position_embeddings": 20}, "algorithm.name=ppo critic.path=side", "has a context of 20 tokens"),
        (
            {"intermediate_size": 55},
            "algorithm.name=ppo critic.path=side parallel.tp=2",
            "does not divide the critic's 55 MLP channels; use 1, or set critic.placement=separate",
        ),
        ({}, "algorithm.name=ppo critic.path=./nowhere", "critic.path: .*nowhere is not a folder"),
        ({}, "algorithm.name=ppo critic.warmup_steps=3", "would freeze the policy for all of train.steps=3"),
        ({}, "model.path=side", "LlamaForSequenceClassification'] is not supported"),
    ],
)
def test_a_bad_model_beside_the_policy(error_of, tmp_path, capsys, changes, overrides, message):
    tiny.save_classifier(tmp_path / "side", **changes)
    capsys.readouterr()
    assert re.search(message, error_of(*overrides.split()))


def test_a_language_model_is_no_reward_model(error_of, tiny_model):
    assert "is not a sequence classifier" in error_of(f"reward.model.path={tiny_model}")


def test_no_ray_head_at_the_address(error_of):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no Ray head answers there" in error_of(f"ray.address=127.0.0.1:{unused.getsockname()[1]}")


def test_a_folder_in_use(error_of, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already in use" in error_of("run.dir=.")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_torchrun_with_the_wrong_number_of_processes(tiny_recipe, tmp_path):
    result = rlcore("train", tiny_recipe, "parallel.pp=3", ranks=2, status=1, cwd=tmp_path)
    assert result.stderr.count("error: parallel.tp x cp x pp x dp = 3 does not match the number of processes, 2") == 1
    assert "rlcore/" not in result.stderr


def test_print_config_takes_overrides_on_either_side_and_imports_no_framework():
    script = (
        "import sys; from rlcore.cli.main import main; "
        "main(['train', 'quickstart', 'train.steps=7', '--print-config', 'optim.lr=0.5']); "
        "assert not {'torch', 'ray', 'transformers'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "  steps: 7\n" in printed and "  lr: 0.5\n" in printed
