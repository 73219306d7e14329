"""A run that is stopped and resumed is the run that never stopped."""

import shutil

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlcore.run.folder import RunFolder
from tests.support.cases import in_accept
from tests.support.oracle import assert_close
from tests.support.runs import assert_same_run, read_jsonl, results_of, saved_steps, stop_in_pool, train_in_pool

# Step 3 ends inside the third epoch of seven rows, and inside the warm-up.
SIX = "train.steps=6 optim.warmup_steps=4 optim.schedule=cosine"
GRPO = "algorithm.kl_coef=0.1 train.minibatches=2"
PPO = "algorithm.name=ppo critic.optim.lr=1e-3 algorithm.kl_coef=0.1 algorithm.kl_target=0.01 algorithm.kl_horizon=40"
LORA = "model.lora.rank=4 algorithm.kl_coef=0.1"
BF16 = "model.dtype=bfloat16"
STEADY = "optim.eps=1e-4"  # so that Adam does not magnify the rounding by which layouts differ


def assert_exact_resume(pool, recipe, folder, settings, stops=(3,)):
    whole = train_in_pool(pool, recipe, folder / "whole", settings)
    for step in stops:
        assert saved_steps(stop_in_pool(pool, recipe, folder / "resumed", settings, step))[-1] == step
    assert results_of(train_in_pool(pool, recipe, folder / "resumed", settings)) == results_of(whole)
    return read_jsonl(whole / "metrics.jsonl")


@pytest.mark.parametrize("dtype", [in_accept("float32"), "bfloat16"])
@pytest.mark.parametrize("method", [in_accept(GRPO), PPO, LORA], ids=["grpo", "ppo", "lora"])
def test_bit_for_bit(cpu_ranks, tiny_recipe, tmp_path, method, dtype):
    rows = assert_exact_resume(cpu_ranks(1), tiny_recipe, tmp_path, f"{SIX} {method} model.dtype={dtype}")
    assert rows[4]["actor/kl"] != 0 and rows[3]["actor/lr"] < rows[4]["actor/lr"]


@pytest.mark.parametrize(
    ("size", "family", "settings"),
    [
        (4, "llama", f"{PPO} {BF16} parallel.pp=2 checkpoint.overlap=true checkpoint.every=1 train.offload=true"),
        (4, "qwen3_moe", f"{BF16} parallel.tp=2 parallel.ep=2 parallel.sequence_parallel=true"),
        (2, "gemma3", f"{LORA} parallel.pp=2 parallel.vpp=2"),
        in_accept(2, "deepseek_v3", f"{BF16} parallel.ep=2"),
        (2, "qwen3_5", "parallel.tp=2"),
        in_accept(4, "qwen3_5_moe", f"{PPO} {BF16} parallel.tp=2 parallel.pp=2"),
        in_accept(2, "qwen3_next", f"{LORA} parallel.ep=2"),
        in_accept(2, "glm4_moe", f"{PPO} parallel.pp=2 train.offload=true"),
    ],
    ids=["pp2-dp2", "experts", "vpp", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe"],
)
def test_bit_for_bit_on_several_ranks(cpu_ranks, tiny_recipe, family_model, tmp_path, size, family, settings):
    short = f"model.path={family_model(family)} train.steps=3 rollout.max_new_tokens=4 eval.sets={{}}"
    assert_exact_resume(cpu_ranks(size), tiny_recipe, tmp_path, f"{short} {settings}", stops=[2])


@pytest.mark.parametrize("method", [f"{PPO} {BF16} critic.warmup_steps=2", in_accept(LORA)], ids=["ppo", "lora"])
def test_in_at_and_after_an_sft_warm_up(cpu_ranks, tiny_recipe, supervised_recipe, tmp_path, method):
    """Its end makes a reference that is not the starting model."""
    warm_up = f"sft.steps=2 sft.lr=1e-3 sft.path={supervised_recipe.with_name('train.jsonl')} train.steps=4"
    assert_exact_resume(cpu_ranks(1), tiny_recipe, tmp_path, f"{warm_up} {method} eval.sets={{}}", stops=[1, 2, 3, 5])


def test_dynamic_sampling_keeps_its_place_in_the_data(cpu_ranks, tiny_recipe, tmp_path):
    settings = "algorithm.dynamic_sampling.enabled=true algorithm.group_size=2 rollout.max_new_tokens=1 eval.sets={}"
    rows = assert_exact_resume(cpu_ranks(1), tiny_recipe, tmp_path, settings, stops=[2])
    assert rows[0]["rollout/rounds"] > 1


def test_dpo(cpu_ranks, supervised_recipe, tmp_path):
    assert_exact_resume(cpu_ranks(1), supervised_recipe, tmp_path, f"{SIX} algorithm.name=dpo")


def assert_same_weights(actual, expected):
    ours, theirs = (load_file(run / "final/model.safetensors") for run in (actual, expected))
    for name, weight in theirs.items():
        assert_close(ours[name], weight, name)


def test_another_layout(ranks, tiny_recipe, tmp_path):
    settings = f"{SIX} {PPO} {STEADY} critic.optim.eps=1e-4"
    whole = train_in_pool(ranks(1), tiny_recipe, tmp_path / "whole", settings)
    stop_in_pool(ranks(4), tiny_recipe, tmp_path / "saved", f"{settings} parallel.tp=2", after=3)
    for size, layout in [(2, "parallel.pp=2"), (1, "")]:
        run = shutil.copytree(tmp_path / "saved", tmp_path / f"on_{size}")
        assert_same_run(train_in_pool(ranks(size), tiny_recipe, run, f"{settings} {layout}"), whole)
        assert_same_weights(run, whole)


@pytest.mark.parametrize("method", ["", in_accept(LORA)], ids=["whole", "lora"])
def test_another_layout_of_experts(ranks, tiny_recipe, family_model, tmp_path, method):
    settings = f"model.path={family_model('qwen3_moe')} rollout.max_new_tokens=4 eval.sets={{}} {STEADY} {method}"
    whole = train_in_pool(ranks(1), tiny_recipe, tmp_path / "whole", settings)
    stop_in_pool(ranks(2), tiny_recipe, tmp_path / "run", f"{settings} parallel.ep=2", after=1)
    split = "parallel.tp=2 parallel.sequence_parallel=true parallel.expert_tp=2"
    stop_in_pool(ranks(2), tiny_recipe, tmp_path / "run", f"{settings} {split}", after=2)
    assert_same_run(train_in_pool(ranks(1), tiny_recipe, tmp_path / "run", settings), whole)
    assert_same_weights(tmp_path / "run", whole)


@pytest.mark.parametrize("method", ["", in_accept(LORA)], ids=["whole", "lora"])
def test_into_and_out_of_a_tp_beyond_the_kv_heads(ranks, tiny_recipe, family_model, tmp_path, method):
    settings = f"model.path={family_model('qwen2')} rollout.max_new_tokens=4 eval.sets={{}} {STEADY} {method}"
    whole = train_in_pool(ranks(1), tiny_recipe, tmp_path / "whole", settings)
    stop_in_pool(ranks(1), tiny_recipe, tmp_path / "run", settings, after=1)
    stop_in_pool(ranks(4), tiny_recipe, tmp_path / "run", f"{settings} parallel.tp=4", after=2)
    assert_same_run(train_in_pool(ranks(2), tiny_recipe, tmp_path / "run", f"{settings} parallel.tp=2"), whole)
    assert_same_weights(tmp_path / "run", whole)


def test_through_the_settings_for_long_contexts_and_large_models(ranks, tiny_recipe, family_model, tmp_path):
    sampling = "rollout.max_new_tokens=4 rollout.top_k=20 rollout.top_p=0.9 rollout.replay_routing=true"
    settings = f"model.path={family_model('qwen3_moe')} {sampling} eval.sets={{}} train.steps=4 {STEADY}"
    whole = train_in_pool(ranks(1), tiny_recipe, tmp_path / "whole", settings)
    layouts = [
        "parallel.cp=2 parallel.ep=2 train.recompute=selective",
        "parallel.cp=2 parallel.shard_parameters=true",
        "optim.offload=true",
    ]
    for step, layout in enumerate(layouts, 1):
        stop_in_pool(ranks(2), tiny_recipe, tmp_path / "run", f"{settings} {layout}", after=step)
    assert_same_run(train_in_pool(ranks(1), tiny_recipe, tmp_path / "run", settings), whole)
    assert_same_weights(tmp_path / "run", whole)


@pytest.fixture(scope="module")
def six_steps(cpu_ranks, tiny_recipe, tmp_path_factory):
    settings = "train.steps=6 eval.every=3 checkpoint.every=3"
    return train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path_factory.mktemp("six"), settings)


def test_raising_the_steps_extends_a_finished_run(cpu_ranks, six_steps, tmp_path):
    train_in_pool(cpu_ranks(1), six_steps / "recipe.yaml", tmp_path, "train.steps=3")
    assert results_of(train_in_pool(cpu_ranks(1), six_steps / "recipe.yaml", tmp_path)) == results_of(six_steps)


def test_what_follows_the_checkpoint_is_replaced(cpu_ranks, six_steps, tmp_path):
    run = shutil.copytree(six_steps, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step_6")
    RunFolder(run).mark(finished_at=None)
    for file in (run / "metrics.jsonl", *run.glob("tensorboard/*")):
        with file.open("ab") as torn:
            torn.write(b'{"step": 7, "act')
    train_in_pool(cpu_ranks(1), six_steps / "recipe.yaml", run, "train.steps=5")
    assert results_of(run)[0][:5] == results_of(six_steps)[0][:5] and len(results_of(run)[0]) == 6
    assert sorted(file.stem[-1] for file in run.glob("samples/*")) == list("12345")
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}, purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Tensors("actor/loss")] == [1, 2, 3, 4, 5]
    assert [event.step for event in events.Tensors("eval/heldout/reward")] == [0, 3, 5]


def test_a_new_run_from_a_chosen_checkpoint(cpu_ranks, six_steps, tmp_path):
    start = f"checkpoint.start_from={six_steps / 'checkpoints/step_3'}"
    stop_in_pool(cpu_ranks(1), six_steps / "recipe.yaml", tmp_path, start, after=4)
    metrics, files = results_of(train_in_pool(cpu_ranks(1), six_steps / "recipe.yaml", tmp_path, start))
    assert metrics[1:] == results_of(six_steps)[0][4:] and files.items() <= results_of(six_steps)[1].items()
