"""A run's rewards are the scores that transformers gives the same chats."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import oracle, tiny
from tests.support.runs import REWARD, read_jsonl, train_in_pool


def rewards_and_scores(run, classifier):
    model, tokenizer = oracle.load(classifier), AutoTokenizer.from_pretrained(classifier)
    rows, scores = read_jsonl(run / "samples/step_1.jsonl"), []
    for row in rows:
        question = row["prompt"].removeprefix("<s>u:").removesuffix("<|end|>a:")
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": row["response"]}]
        ids = tokenizer.apply_chat_template(chat) if tokenizer.chat_template else tokenizer(question + row["response"])
        with torch.no_grad():
            scores.append(model(torch.tensor([ids["input_ids"]])).logits.item())
    return rows, scores


@pytest.mark.parametrize(
    ("size", "layout", "changes"),
    [
        (1, "", {"template": None, "pad_token_id": None}),
        (2, "parallel.tp=2", {"pad_token_id": tiny.TURN_END}),
        (8, "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true", {}),
    ],
)
def test_alone_and_with_a_tokenizer_of_its_own(ranks, tiny_recipe, tmp_path, size, layout, changes):
    classifier = tiny.save_classifier(tmp_path / "model", **changes)
    template = changes.get("template", tiny.TEMPLATE.replace("[0]", ""))
    tiny.save_tokenizer(classifier, template, [*tiny.SPECIAL, *reversed(tiny.TOKENS[len(tiny.SPECIAL) :])])
    settings = f"{layout} reward.name=null reward.model.path={classifier} train.steps=1"
    rows, scores = rewards_and_scores(train_in_pool(ranks(size), tiny_recipe, tmp_path / "run", settings), classifier)
    oracle.assert_close([row["reward"] for row in rows], scores, "the scores")


def test_added_to_a_rule(cpu_ranks, tiny_recipe, tiny_classifier, tmp_path):
    settings = f"reward.model.path={tiny_classifier} reward.model.weight=-0.5 train.steps=1"
    rows, scores = rewards_and_scores(train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path, settings), tiny_classifier)
    exec(REWARD, rule := {})
    expected = [rule["lowercase"](row["response"]) - 0.5 * score for row, score in zip(rows, scores, strict=True)]
    oracle.assert_close([row["reward"] for row in rows], expected, "the rewards")
    metrics = read_jsonl(tmp_path / "metrics.jsonl")[1]
    parts = metrics["rollout/reward/rule"] - 0.5 * metrics["rollout/reward/model"]
    assert metrics["rollout/reward"] == pytest.approx(parts)


def test_a_chat_beyond_its_context_is_a_counted_failure(cpu_ranks, tiny_recipe, tmp_path):
    classifier = tiny.save_classifier(tmp_path / "model", max_position_embeddings=36)
    settings = f"reward.model.path={classifier} train.steps=1 eval.sets={{}}"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    samples = read_jsonl(run / "samples/step_1.jsonl")
    failed = [row["reward"] for row in samples if "failure" in row]
    assert 0 < len(failed) == read_jsonl(run / "metrics.jsonl")[0]["rollout/reward_failures"] < len(samples)
    assert set(failed) == {min(0, *(row["reward"] for row in samples))}
