"""Whole runs with a critic."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlcore.config.load import load_recipe
from rlcore.core.batch import TrainGroup, TrainSample, annotated, samples_of
from rlcore.core.trajectory import Trajectory
from tests.support import formulas, oracle
from tests.support.cases import in_accept
from tests.support.runs import assert_same_run, read_jsonl, rlcore, train_in_pool

PPO = "algorithm.name=ppo critic.optim.lr=1e-3"
EVERYTHING = (
    f"{PPO} train.minibatches=2 train.update_epochs=2 critic.warmup_steps=1 algorithm.gae_lambda=0.9 "
    "algorithm.kl_coef=0.1 algorithm.kl_target=0.01 algorithm.kl_horizon=40 algorithm.entropy_coef=0.01 "
    "algorithm.dual_clip=3 algorithm.behave_imp_weight_cap=5 optim.eps=1e-4 critic.optim.eps=1e-4"
)


@pytest.fixture(scope="module")
def one_rank(ranks, tiny_recipe, tiny_classifier, tmp_path_factory):
    settings = f"{EVERYTHING} reward.model.path={tiny_classifier} reward.model.weight=0.1"
    return train_in_pool(ranks(1), tiny_recipe, tmp_path_factory.mktemp("ppo"), settings)


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        in_accept(2, "train.max_tokens_per_microbatch=1"),
        in_accept(2, "parallel.pp=2 parallel.stage_layers=[1,4]"),
        (8, "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true"),
    ],
)
def test_layout_changes_nothing(ranks, one_rank, tmp_path, size, overrides):
    assert_same_run(train_in_pool(ranks(size), one_rank / "recipe.yaml", tmp_path, overrides), one_rank)


def test_devices_of_their_own_change_nothing(device_type, one_rank, tmp_path):
    if device_type == "cuda":
        pytest.skip("the GPU tests do without Ray")
    apart = [f"{key}.placement=separate" for key in ("critic", "reward.model", "rollout")]
    result = rlcore("train", one_rank / "recipe.yaml", *apart, "critic.parallel.tp=2", f"run.dir={tmp_path}")
    assert "TP 2 x PP 1 x DP 1, separate" in result.stdout
    assert_same_run(tmp_path, one_rank)


def test_the_policy_waits_for_the_critic_and_the_kl_coefficient_adapts(one_rank):
    _, frozen, first, second = read_jsonl(one_rank / "metrics.jsonl")
    assert "actor/grad_norm" not in frozen and frozen["critic/grad_norm"] > 0 and frozen["critic/value"] == 0
    assert first["actor/kl"] == pytest.approx(0, abs=1e-6) and abs(second["actor/kl"]) > 1e-3
    assert [row["actor/kl_coef"] for row in (frozen, first, second)] == pytest.approx([0.1, 0.1, 0.1 * (1 - 0.2 / 2)])
    assert second["actor/clip_ratio"] > 0 and second["critic/skipped_updates"] == 0


def replayed(rows):
    """A step's saved samples as a batch of groups of one."""
    batch = []
    for key, row in enumerate(rows):
        ids = np.array(row["response_ids"])
        batch.append(TrainGroup(row["prompt_ids"], (TrainSample(key, Trajectory.given(ids, ids >= 0)),)))
    return batch


@torch.no_grad()
def outputs_of(function, batch):
    return {g.samples[0].key: function(g.prompt_ids, g.samples[0].trajectory.ids).numpy() for g in batch}


def test_a_run_is_what_plain_ppo_on_transformers_makes_of_its_samples(ranks, tiny_recipe, tiny_model, tmp_path):
    # The large eps keeps Adam from magnifying rounding, and from hiding a gradient's scale.
    settings = (
        "algorithm.name=ppo algorithm.group_size=1 algorithm.kl_coef=0.5 algorithm.gae_lambda=0.8 "
        "train.update_epochs=2 optim.eps=1e-3 optim.clip_grad=null critic.value_clip=0.02 "
        "critic.optim.lr=3e-3 critic.optim.eps=1e-3 critic.optim.clip_grad=null critic.optim.betas=[0.5,0.9]"
    )
    recipe = load_recipe(str(train_in_pool(ranks(1), tiny_recipe, tmp_path, settings) / "recipe.yaml"))
    policy, reference = oracle.load(tiny_model), oracle.load(tiny_model)
    critic = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1, attn_implementation="eager")
    critic.score.weight.data.zero_()
    optimizers = {
        "actor": (policy, "reinforcement", torch.optim.Adam(policy.parameters(), 1e-3, eps=1e-3)),
        "critic": (critic, "value", torch.optim.Adam(critic.parameters(), 3e-3, (0.5, 0.9), eps=1e-3)),
    }
    sources = {
        "old_logprobs": lambda *ids: oracle.token_logprobs(policy, *ids)[0],
        "reference_logprobs": lambda *ids: oracle.token_logprobs(reference, *ids)[0],
        "values": lambda *ids: oracle.token_values(critic, *ids),
    }
    for metrics in read_jsonl(tmp_path / "metrics.jsonl")[1:]:
        rows = read_jsonl(tmp_path / f"samples/step_{metrics['step']}.jsonl")
        batch, unused = replayed(rows), torch.zeros(99)
        for field, function in sources.items():
            batch = annotated(batch, field, outputs_of(function, batch))
        groups = [[(rows[each.key]["reward"], formulas.tokens_of(each, unused, unused))] for each in samples_of(batch)]
        results = formulas.advantages_and_returns(groups, recipe.algorithm)
        for field, own in zip(("advantages", "returns"), results, strict=True):
            batch = annotated(batch, field, dict(enumerate(map(np.array, own))))
        for name, (model, objective, optimizer) in optimizers.items():
            figures = []
            for _ in range(2):
                optimizer.zero_grad()
                loss = oracle.backward(model, batch, recipe, objective)[1]["loss"]
                figures.append((loss, torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])))
                optimizer.step()
            logged = metrics[f"{name}/loss"], metrics[f"{name}/grad_norm"]
            assert logged == pytest.approx(tuple(np.mean(figures, axis=0)), rel=oracle.TOLERANCE)
    for name, weight in oracle.load(tmp_path / "final").state_dict().items():
        oracle.assert_close(weight, policy.state_dict()[name], name)


@pytest.mark.parametrize("dtype", ["float32", in_accept("bfloat16")])
def test_the_critic_explains_a_reward_that_the_prompt_decides(ranks, tiny_recipe, tmp_path, dtype):
    (tmp_path / "parity.py").write_text("def reward(answer): return answer % 2")
    task = f"reward.name={tmp_path / 'parity.py'}:reward rollout.max_new_tokens=3 train.prompts_per_step=7"
    settings = f"{PPO} {task} model.dtype={dtype} train.steps=40 critic.warmup_steps=35 critic.optim.lr=3e-3"
    rows = read_jsonl(train_in_pool(ranks(1), tiny_recipe, tmp_path / "run", settings) / "metrics.jsonl")
    assert rows[1]["critic/explained_variance"] == 0 and rows[-1]["critic/explained_variance"] > 0.8
