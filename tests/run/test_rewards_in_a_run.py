"""What the reward sees during a run, and what becomes of its failures."""

import re
from collections import Counter

import pytest

from tests.support.runs import read_jsonl, train_in_pool

RECORDER = """
import json, pathlib

def reward(prompt, response, answer, messages, finish_reason):
    with pathlib.Path(__file__).with_suffix(".jsonl").open("a") as file:
        print(json.dumps([prompt, response, answer, messages, finish_reason]), file=file)
    return {"score": len(response), "accuracy": answer % 2}
"""


def reward_in(folder, source):
    (folder / "user.py").write_text(source)
    return f"reward.name={folder / 'user.py'}:reward"


@pytest.mark.parametrize("dp", [1, 2])
def test_evaluation_scores_each_row_once(cpu_ranks, tiny_recipe, tmp_path, dp):
    overrides = f"{reward_in(tmp_path, RECORDER)} eval.every=2 data.reply_prefix=<think>"
    rows = read_jsonl(train_in_pool(cpu_ranks(dp), tiny_recipe, tmp_path / "run", overrides) / "metrics.jsonl")
    assert {row["step"]: row["eval/heldout/accuracy"] for row in rows if "time/eval" in row} == dict.fromkeys(
        [0, 2, 3], 6 / 13
    )
    calls = read_jsonl(tmp_path / "user.jsonl")
    assert Counter(answer for prompt, _, answer, *_ in calls if prompt.startswith("heldout")) == dict.fromkeys(
        range(13), 3
    )
    assert {reason for *_, reason in calls} == {"stop", "length"}
    for prompt, response, _, messages, _ in calls:
        assert response.startswith("<think>") and not re.search(r"</s>|<\|end\|>", response)
        assert messages == [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def test_a_reward_that_raises_on_wrong_replies_still_teaches(cpu_ranks, tiny_recipe, tmp_path):
    source = "def reward(response): return {'accuracy': 1 / (sum(map(ord, response)) % 4 > 0)}"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{reward_in(tmp_path, source)} eval.sets={{}}")
    row, samples = read_jsonl(run / "metrics.jsonl")[0], read_jsonl(run / "samples/step_1.jsonl")
    failed = [sample["reward"] for sample in samples if sample.get("failure") == "error"]
    assert failed == [0] * row["rollout/reward_failures"] != []
    assert row["rollout/reward"] == row["rollout/accuracy"] == pytest.approx(1 - len(failed) / 20)
    assert row["actor/grad_norm"] > 0


def test_a_resume_keeps_the_floor(cpu_ranks, tiny_recipe, tmp_path):
    source = """
def reward(completions, trainer_state):
    return [-7 if trainer_state.global_step == 0 else 1 / (sum(map(ord, text)) % 5 > 0) for text in completions]
"""
    settings, run = f"{reward_in(tmp_path, source)} eval.sets={{}}", tmp_path / "run"
    for steps in (1, 2):
        train_in_pool(cpu_ranks(1), tiny_recipe, run, f"{settings} train.steps={steps}")
    outcomes = {(each["reward"], each.get("failure")) for each in read_jsonl(run / "samples/step_2.jsonl")}
    assert outcomes == {(1, None), (-7, "error")}


def test_an_evaluation_with_gaps_is_not_the_best(cpu_ranks, tiny_recipe, tmp_path):
    source = """
def reward(prompts, trainer_state):
    step = trainer_state.global_step
    return [None if step == 2 and prompt.startswith("heldout 1") else {2: 9, 1: 5}.get(step, 0) for prompt in prompts]
"""
    settings = f"{reward_in(tmp_path, source)} eval.every=1 checkpoint.best=eval/heldout/reward"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    rows = read_jsonl(run / "metrics.jsonl")
    assert [(row["eval/heldout/reward"], row["eval/heldout/incomplete"]) for row in rows[1:3]] == [(5, 0), (9, 1)]
    assert (run / "best").resolve().name == "step_1"


def test_a_failed_evaluation_costs_no_training(cpu_ranks, tiny_recipe, tmp_path):
    source = "trained = []\ndef reward(prompt):\n  trained.extend(prompt.startswith('train') * [1])\n"
    source += "  return 1 / (prompt.startswith('train') or not trained)"
    run = train_in_pool(
        cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{reward_in(tmp_path, source)} reward.concurrency=1"
    )
    assert read_jsonl(run / "metrics.jsonl")[-1]["eval/heldout/reward_failures"] == 13
    assert (run / "final").is_dir()
