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


def test_failed_rewards_are_counted_and_are_not_zeros(cpu_ranks, tiny_recipe, tmp_path):
    source = "def reward(response): return 5 / (sum(map(ord, response)) % 4 > 0)"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{reward_in(tmp_path, source)} eval.sets={{}}")
    row, rewards = (
        read_jsonl(run / "metrics.jsonl")[0],
        [row["reward"] for row in read_jsonl(run / "samples/step_1.jsonl")],
    )
    assert row["rollout/reward_failures"] == rewards.count(None) > 0
    assert (row["rollout/reward"], row["actor/grad_norm"]) == (5, 0)


def test_a_failed_evaluation_costs_no_training(cpu_ranks, tiny_recipe, tmp_path):
    source = "trained = []\ndef reward(prompt):\n  trained.extend(prompt.startswith('train') * [1])\n"
    source += "  return 1 / (prompt.startswith('train') or not trained)"
    run = train_in_pool(
        cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{reward_in(tmp_path, source)} reward.concurrency=1"
    )
    assert read_jsonl(run / "metrics.jsonl")[-1]["eval/heldout/reward_failures"] == 13
    assert (run / "final").is_dir()
