"""The maths reward and `rlcore eval` on the real GSM8K."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from rlcore import rewards
from tests.support import oracle
from tests.support.runs import command, read_jsonl

DATA = Path(os.environ.get("GSM8K", ""))
pytestmark = [
    pytest.mark.accept,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not DATA.name, reason="set GSM8K to the folder that holds train.jsonl and test.jsonl"),
]


@pytest.mark.parametrize("reward", [rewards.math, rewards.gsm8k_strict])
def test_every_reference_solution_is_right_until_its_final_number_changes(reward):
    solutions = [row["answer"] for split in ("train", "test") for row in read_jsonl(DATA / f"{split}.jsonl")]
    assert len(solutions) == 8792
    for solution in solutions:
        work, _, result = solution.rpartition("#### ")
        number = int(result.replace(",", ""))
        assert reward(solution, solution) == reward(solution, result) == reward(f"{work}#### {number}", solution) == 1
        assert reward(f"{work}#### {number + 1:,}", solution) == reward(f"{work}#### {-number or 1}", solution) == 0


def test_greedy_replies_are_those_of_transformers(smollm2, tmp_path):
    settings = [
        f"data.path={DATA / 'test.jsonl'}",
        "data.max_rows=50",
        "model.dtype=float32",
        "rollout.max_new_tokens=256",
    ]
    subprocess.run(command("eval", "gsm8k", *settings, "data.system_prompt=null", "--output", tmp_path), check=True)
    ours = read_jsonl(tmp_path / "samples/SmolLM2-135M-Instruct/data.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    chats = [[{"role": "user", "content": row["question"]}] for row in read_jsonl(DATA / "test.jsonl")[:50]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        ids = oracle.load(smollm2).generate(**prompts, max_new_tokens=256, do_sample=False)
    theirs, end = ids[:, prompts["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
    assert [each["response_ids"] for each in ours] == [
        own[: own.index(end) + 1] if end in own else own for own in theirs
    ]
    print(f"50 replies of {sum(len(each['response_ids']) for each in ours)} tokens are the same")
