import json
import shutil

import pytest

from rlcore.algorithms.checks import checked_algorithm
from rlcore.commands.proofs.miniature import Miniature
from rlcore.commands.proofs.rehearse import rehearse
from rlcore.config.combinations import check_combinations
from rlcore.config.compose import shipped_recipes
from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError
from rlcore.formats.random_model import copy_tokenizer
from rlcore.monitor.console import without_advice
from rlcore.run.model_files import read_models
from tests.support.families import FIELDS
from tests.support.records import run_log
from tests.support.runs import rlcore, write_jsonl
from tools.shapes import SHAPES


def without_weights(folder, shape, tokenizer):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"vocab_size": 128}))
    copy_tokenizer(tokenizer, folder)
    return f"model.path={folder}"


def miniature(recipe, settings, folder):
    recipe = load_recipe(str(recipe), settings)
    small = Miniature(recipe, read_models(recipe, checked_algorithm(recipe).roles), folder).recipe
    check_combinations(small)
    models = read_models(small, checked_algorithm(small).roles)
    assert all(model.with_weights().architecture.hidden == 128 for model in models.values())
    return small, models


@pytest.mark.parametrize("family", FIELDS)
def test_the_tiny_model_is_of_the_same_kind(family_model, tiny_recipe, tmp_path, family):
    settings = [f"model.path={family_model(family)}", "algorithm.name=ppo"]
    real = read_models(load_recipe(str(tiny_recipe), settings), ["policy"])["policy"]
    small = miniature(tiny_recipe, settings, tmp_path)[1]["policy"]
    ours, theirs = small.architecture, real.architecture
    assert set(ours.attention) == set(theirs.attention) and small.chat.vocabulary == real.chat.vocabulary
    for name in ("tied", "vocab", "qk_norm", "qkv_bias", "output_norms", "activation", "names"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert {type(each) for each in ours.sublayers} == {type(each) for each in theirs.sublayers}
    assert (bool(ours.experts), bool(ours.dense_layers)) == (bool(theirs.experts), bool(theirs.dense_layers))


def test_shipped_recipes_shrink_and_keep_their_kinds_of_parallelism(tiny_model, tiny_classifier, tmp_path):
    model = without_weights(tmp_path / "real", "qwen3_30b_a3b", tiny_model)
    for name in shipped_recipes():
        settings = [model, "data.path=rows.jsonl", *[f"reward.model.path={tiny_classifier}"] * (name == "reward_model")]
        settings += [f"teacher.path={tiny_model}"] * (name == "distill")
        real, (small, _) = load_recipe(name, settings), miniature(name, settings, tmp_path / "small")
        shutil.rmtree(tmp_path / "small")
        for degree in ("tp", "cp", "pp", "vpp", "ep"):
            assert getattr(small.parallel, degree) == min(2, getattr(real.parallel, degree))
        assert small.parallel.dp == (1 if small.parallel.ranks_per_dp == 8 else min(2, real.parallel.dp or 2))
        assert (small.rollout.placement, small.algorithm.name) == (real.rollout.placement, real.algorithm.name)


@pytest.mark.accept
def test_every_setting_for_long_contexts_and_large_models_is_rehearsed(tiny_recipe, tiny_model, tmp_path):
    settings = "parallel.tp=8 parallel.cp=4 parallel.ep=8 parallel.dp=1 parallel.shard_parameters=true"
    settings += " optim.offload=true train.recompute=selective"
    settings += " rollout.replay_routing=true rollout.top_k=20 rollout.top_p=0.9"
    model = without_weights(tmp_path / "real", "qwen3_30b_a3b", tiny_model)
    printed = rlcore("rehearse", tiny_recipe, model, *settings.split()).stdout
    covered = "tp 2, cp 2, ep 2, sharded parameters, selective recompute, the optimizer in host memory, routing replay"
    assert "The rehearsal has passed" in printed and covered in printed


def test_the_users_store_and_folder_are_not_written_to(tiny_recipe, tmp_path):
    settings = [f"buffer.store=sqlite:///{tmp_path}/real.db", f"run.dir={tmp_path}/real"]
    small, _ = miniature(tiny_recipe, settings, tmp_path / "small")
    assert f"{tmp_path}/small/" in small.buffer.store and small.run.dir.startswith(f"{tmp_path}/small/")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.name=ppo critic.placement=separate critic.parallel.tp=3", "critic.parallel.tp=3 does not divide"),
        ("parallel.dp=4 rollout.replicas=3", "must equal that"),
        ("algorithm.name=ppo critic.warmup_steps=9", "would freeze the policy"),
        ("rollout.kv_cache_gib=1e-6", "cannot hold the longest prompt"),
    ],
)
def test_what_the_miniature_would_hide_is_checked_first(tiny_recipe, settings, message):
    with pytest.raises(UserError, match=message):
        rehearse(load_recipe(str(tiny_recipe), settings.split()))


def test_a_bug_that_only_right_replies_reach(tiny_recipe, tmp_path):
    (tmp_path / "user.py").write_text(
        "def reward(response, answer):\n    return response == str(answer) and 1 / answer"
    )
    with pytest.raises(UserError, match=r"(?s)1 trial.* of the reward have failed.*user.py.*ZeroDivisionError"):
        rehearse(load_recipe(str(tiny_recipe), [f"reward.name={tmp_path}/user.py:reward"]))


@pytest.mark.faults
def test_a_bug_that_some_random_replies_reach(tiny_recipe, tmp_path):
    (tmp_path / "user.py").write_text(
        "def reward(response):\n    return 1 / (' know' in response or response.isdigit() or len(response) % 3)"
    )
    tolerant = "reward.max_failure_ratio=1"  # a real run would go on; a rehearsal must not
    reward = f"reward.name={tmp_path}/user.py:reward"
    result = rlcore("rehearse", tiny_recipe, reward, tolerant, "parallel.dp=1", "eval.sets={}", status=2)
    assert "ZeroDivisionError" in result.stderr and "the rehearsal has failed" in result.stderr


def test_a_run_without_advice_still_warns_of_faults(tmp_path, capsys):
    with run_log(tmp_path) as log, without_advice():
        for step in (1, 2):
            log.write_metrics(step, {"rollout/no_eos_ratio": 1.0, "rollout/reward_failures": 1})
    warnings = capsys.readouterr().err
    assert "The reward fails" in warnings and "rollout.max_new_tokens" not in warnings


@pytest.mark.accept
def test_advice_is_about_the_real_recipe_only(tiny_recipe, tmp_path):
    """The random model's replies are cut off, and the second part's `train.steps` moves the decay."""
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n % 7}", "answer": n % 7} for n in range(8)])
    settings = f"data.path={rows} parallel.dp=1 rollout.max_new_tokens=32 optim.schedule=cosine eval.sets={{}}"
    result = rlcore("rehearse", tiny_recipe, *settings.split())
    warnings = [line for line in result.stderr.splitlines() if line.startswith("warning:")]
    assert len(warnings) == 1 and "1 row(s) repeat" in warnings[0] and "Try:" not in result.stderr


@pytest.mark.accept
@pytest.mark.parametrize(
    ("recipe", "shape", "kinds"),
    [
        ("gpus_64", "qwen3_32b", ""),
        *(("moe", shape, ", ep 2") for shape in ("qwen3_30b_a3b", "qwen3_5_35b_a3b", "deepseek_v3")),
    ],
)
def test_a_clusters_recipe(tiny_model, tmp_path, recipe, shape, kinds):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(9)]
    )
    settings = [
        without_weights(tmp_path / "real", shape, tiny_model),
        f"data.path={rows}",
        f"eval.sets.test.path={rows}",
    ]
    output = rlcore("rehearse", recipe, *settings, cwd=tmp_path).stdout
    assert "resume  after step 1" in output and f"two steps of grpo, with tp 2, pp 2, dp 2{kinds}" in output
    assert "It did not cover:\n  - the real weights" in output and not (tmp_path / "runs").exists()
