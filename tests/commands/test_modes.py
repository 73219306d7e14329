"""Exploring, storing, replaying, and training from a store."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlcore.config.load import load_recipe
from rlcore.core.errors import SourceFailed, UserError
from rlcore.run.train import train
from tests.support.runs import read_jsonl, results_of, saved_steps, stop_in_pool, train_in_pool, weights_of

REPLAY = "buffer.priority=linear_decay buffer.reuse_cooldown=1 buffer.max_age=3 train.steps=6 eval.sets={}"


@pytest.fixture
def run(cpu_ranks, tiny_recipe, tmp_path):
    return lambda name, settings, ranks=1: train_in_pool(cpu_ranks(ranks), tiny_recipe, tmp_path / name, settings)


@pytest.fixture
def failure(cpu_ranks, tiny_recipe, tmp_path):
    def message(name, settings):
        recipe = load_recipe(str(tiny_recipe), [*settings.split(), f"run.dir={tmp_path / name}"])
        return cpu_ranks(1).run(_failure_of, recipe)[0]

    return message


def _failure_of(recipe):
    with pytest.raises((UserError, SourceFailed)) as error:
        train(recipe, "tiny")
    return str(error.value)


@pytest.fixture(scope="module")
def first_update(cpu_ranks, tiny_recipe, tmp_path_factory):
    return train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path_factory.mktemp("both"), "train.steps=1 eval.sets={}")


def test_explore_and_train_give_the_first_update_of_both(run, new_store, first_update, tmp_path):
    explored = run("explore", f"run.mode=explore buffer.store={new_store} train.steps=2")
    trained = run("train", f"run.mode=train buffer.store={new_store} train.steps=1")
    assert results_of(trained)[1] == results_of(first_update)[1]
    assert results_of(first_update)[0][0].items() <= results_of(trained)[0][0].items()
    assert not (explored / "final").exists() and "time/engine_wait" not in read_jsonl(trained / "metrics.jsonl")[0]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_the_same_for_ppo_with_lora_a_reward_model_and_a_filter(run, tiny_classifier, tmp_path):
    settings = (
        f"algorithm.name=ppo algorithm.kl_coef=0.1 model.lora.rank=2 reward.model.path={tiny_classifier} "
        "algorithm.dynamic_sampling.enabled=true train.steps=1 eval.sets={}"
    )
    run("explore", f"{settings} run.mode=explore buffer.store={tmp_path}/a.jsonl")
    trained = run("train", f"{settings} run.mode=train buffer.store={tmp_path}/a.jsonl")
    assert weights_of(trained) == weights_of(run("both", settings))


def test_a_saved_rollout_replays_from_the_start_and_from_a_checkpoint(run, tmp_path):
    settings = f"buffer.store={tmp_path}/a.jsonl checkpoint.every=1 checkpoint.keep=null eval.sets={{}}"
    both = run("both", settings)
    bare = "run.mode=train data.path=null train.steps=null reward.name=gone.py:reward"
    assert weights_of(run("whole", f"{settings} {bare}")) == weights_of(both)
    last = run("last", f"{settings} run.mode=train checkpoint.start_from={both}/checkpoints/step_2")
    assert weights_of(last) == weights_of(both) and len(read_jsonl(last / "metrics.jsonl")) == 1


def test_older_tokens_are_weighted_unless_that_is_switched_off(run, tmp_path):
    store = f"buffer.store={tmp_path}/a.jsonl train.steps=2"
    run("explore", f"{store} run.mode=explore")
    modes = {"usual": "", "capped": "algorithm.behave_imp_weight_cap=5", "off": "algorithm.behave_imp_weight_mode=none"}
    rows = {
        name: read_jsonl(run(name, f"{store} run.mode=train {own}") / "metrics.jsonl") for name, own in modes.items()
    }
    assert [row["buffer/max_staleness"] for row in rows["usual"]] == [0, 1]
    norms = {name: own[1]["actor/grad_norm"] for name, own in rows.items()}
    assert norms["usual"] == pytest.approx(norms["capped"], rel=1e-3) != norms["off"]


def test_another_models_groups_are_weighted_from_the_first_step(run, first_update, tmp_path):
    store = f"buffer.store={tmp_path}/a.jsonl train.steps=1"
    run("explore", f"{store} run.mode=explore model.path={first_update}/final")
    capped = run("capped", f"{store} run.mode=train algorithm.behave_imp_weight_cap=5")
    assert weights_of(run("usual", f"{store} run.mode=train")) == weights_of(capped)


def test_explorers_resume_and_differ(run, failure, cpu_ranks, tiny_recipe, tmp_path):
    settings = f"run.mode=explore buffer.store={tmp_path}/a.jsonl"
    stop_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "a", settings, after=1)
    run("b", settings), run("a", settings), run("a", settings)
    groups = [record for record in read_jsonl(tmp_path / "a.jsonl") if "group" in record]
    assert Counter(record["draw"] for record in groups) == dict.fromkeys(range(15), 2)
    assert len({str(record["samples"]) for record in groups}) == 30
    assert "holds a run of run.mode=explore" in failure("a", f"{settings} run.mode=train")
    assert "holds no model" in failure("c", f"checkpoint.start_from={tmp_path / 'a'}")


def test_a_store_that_runs_out(run, failure, tmp_path):
    store = f"buffer.store={tmp_path}/a.jsonl"
    assert "does not exist" in failure("train", f"{store} run.mode=train")
    run("explore", f"{store} run.mode=explore train.steps=1 train.prompts_per_step=7")
    assert "holds 7 group(s), enough for 2 of train.steps=3" in failure("train", f"{store} run.mode=train")
    assert "no group left for step 3" in failure("train", f"{store} run.mode=train buffer.wait_seconds=0.1")
    assert saved_steps(tmp_path / "train") == [2]
    assert (run("train", f"{store} run.mode=train train.steps=2") / "final").is_dir()
    run("explore", f"{store} run.mode=explore train.steps=3 train.prompts_per_step=7")
    assert "newest group is 2 steps old" in failure("young", f"{store} run.mode=train buffer.max_age=1")
    run("young", f"{store} run.mode=train buffer.max_age=1 train.steps=2")
    assert "last 11 are older than buffer.max_age=1" in failure("young", f"{store} run.mode=train buffer.max_age=1")
    reuse = "buffer.priority=linear_decay buffer.reuse_cooldown=1 buffer.max_age=9 train.steps=null"
    rows = read_jsonl(run("reuse", f"{store} run.mode=train {reuse}") / "metrics.jsonl")
    assert [row["buffer/position"] for row in rows] == [5, 10, 13, 16, 19, 21]


def test_a_trainer_waits_for_its_explorer(run, cpu_ranks, tmp_path):
    store = f"buffer.store=sqlite:///{tmp_path}/a.db"
    cpu_ranks(1), cpu_ranks(2)
    with ThreadPoolExecutor() as threads:
        trained = threads.submit(run, "train", f"{store} run.mode=train buffer.wait_seconds=200")
        while not (tmp_path / "train/recipe.yaml").exists() and not trained.done():
            time.sleep(0.05)
        run("explore", f"{store} run.mode=explore", ranks=2)
    assert [row["buffer/position"] for row in read_jsonl(trained.result() / "metrics.jsonl")] == [5, 10, 15]


def test_replay_and_its_resume(run, cpu_ranks, tiny_recipe, tmp_path):
    whole = run("whole", REPLAY)
    rows = read_jsonl(whole / "metrics.jsonl")
    assert [row["buffer/replayed"] for row in rows] == [0, 0, 2, 2, 2, 2]
    assert [row["buffer/max_staleness"] for row in rows] == [0, 0, 2, 2, 2, 2]
    samples = read_jsonl(whole / "samples/step_3.jsonl")[::4]
    assert [(each["group"], each.get("response_versions", [2])[0]) for each in samples] == [
        *[(10, 2), (11, 2), (12, 2)],
        *[(0, 0), (1, 0)],
    ]
    stop_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "resumed", REPLAY, after=3)
    assert results_of(run("resumed", REPLAY)) == results_of(whole)
