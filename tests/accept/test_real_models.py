"""Slow checks on SmolLM2-135M-Instruct, which they download."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlcore.commands.doctor import diagnose
from rlcore.data import ages
from rlcore.formats.lora_weights import dithered_to_bfloat16
from tests.support import oracle
from tests.support.parity import assert_matches_transformers
from tests.support.runs import ASYNCHRONOUS, STUCK_SYNC, command, read_jsonl, results_of
from tests.support.workers import random_groups, setup_for
from tools.time_to_distill import overrides_for, write_prompts

pytestmark = [pytest.mark.accept, pytest.mark.timeout(1800)]
CHATS = {
    "A baker has 17 rolls and bakes 26 more. How many has she now?": [
        "She has 43 rolls now.",
        "Adding the two gives 17 + 26 = 33 rolls.",
        "Many",
    ],
    "Write a line about rain.": ["Soft rain taps the window,\nand the street lamps blur into gold."],
}


def chat_groups(folder):
    """Each turn ends with SmolLM2's padding token, whose embedding gets a gradient only from the head."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in CHATS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    replies = [tokenizer([reply + tokenizer.eos_token for reply in own])["input_ids"] for own in CHATS.values()]
    groups = random_groups([(len(prompt), list(map(len, own))) for prompt, own in zip(prompts, replies, strict=True)])
    for group, prompt, own in zip(groups, prompts, replies, strict=True):
        group.prompt_ids[:] = prompt
        for sample, reply in zip(group.samples, own, strict=True):
            sample.trajectory.ids[:] = reply
    return groups


def accuracy_in_transformers(folder):
    tokenizer, rows = AutoTokenizer.from_pretrained(folder, padding_side="left"), ages.rows("builtin:ages-heldout")
    prompts = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        ids = AutoModelForCausalLM.from_pretrained(folder).generate(**prompts, max_new_tokens=4, do_sample=False)
    replies = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(reply.strip() == row["answer"] for reply, row in zip(replies, rows, strict=True)) / len(rows)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"quickstart train.seed={seed}" for seed in range(3)),
        "quickstart_ppo",
        f"quickstart {ASYNCHRONOUS} train.steps=45",
        *(f"quickstart_lora train.seed={seed}" for seed in range(2)),
        pytest.param("quickstart rollout.engine=vllm", marks=pytest.mark.vllm),
    ],
)
def test_quickstart(smollm2, tmp_path, setting):
    start = time.monotonic()
    words = command("train", *setting.split(), f"run.dir={tmp_path}")
    output = subprocess.run(words, check=True, stderr=subprocess.PIPE, text=True).stderr
    seconds, rows = time.monotonic() - start, read_jsonl(tmp_path / "metrics.jsonl")
    before, after = rows[0]["eval/heldout/accuracy"], rows[-1]["eval/heldout/accuracy"]
    elsewhere = accuracy_in_transformers(tmp_path / "final")
    print(f"{setting}: {before:.0%} to {after:.0%} in {seconds:.0f} s; {elsewhere:.0%} in transformers")
    assert 0.25 < before < 0.42 and after >= 0.85
    assert elsewhere == pytest.approx(after, abs=0.0301)
    if "train.seed" in setting and "lora" not in setting:
        assert diagnose(tmp_path).findings == [] and "since step" not in output
    if "lora" in setting:
        assert_the_adapter_is_the_merged_model(smollm2, tmp_path / "final")


@pytest.fixture(scope="module")
def teacher(smollm2, tmp_path_factory):
    run = tmp_path_factory.mktemp("teacher")
    subprocess.run(command("train", "quickstart", "eval.sets={}", f"run.dir={run}"), check=True)
    return run / "final"


@pytest.mark.parametrize("form", ["sampled", "exact"])
def test_distillation_from_the_quick_start(teacher, tmp_path, form):
    overrides, run = overrides_for(form, teacher, write_prompts(tmp_path / "prompts.jsonl")), tmp_path / "run"
    subprocess.run(command("train", "quickstart", *overrides, f"run.dir={run}"), check=True)
    rows = read_jsonl(run / "metrics.jsonl")
    before, after = rows[0]["eval/heldout/accuracy"], rows[-1]["eval/heldout/accuracy"]
    print(f"distill, {form}: {before:.0%} to {after:.0%}")
    assert 0.25 < before < 0.42 and after > 0.85 and not any("rollout/reward" in row for row in rows)
    assert accuracy_in_transformers(run / "final") == pytest.approx(after, abs=0.0301)
    assert diagnose(run).findings == []


@pytest.mark.parametrize("seed", range(2))
def test_quickstart_agent(smollm2, tmp_path, seed):
    start = time.monotonic()
    subprocess.run(command("train", "quickstart_agent", f"train.seed={seed}", f"run.dir={tmp_path}"), check=True)
    seconds, rows = time.monotonic() - start, read_jsonl(tmp_path / "metrics.jsonl")
    before, after = rows[0]["eval/heldout/accuracy"], rows[-1]["eval/heldout/accuracy"]
    print(f"quickstart_agent, seed {seed}: {before:.0%} to {after:.0%} in {seconds:.0f} s")
    assert before < 0.5 and after > 0.8 and rows[-1]["rollout/turns"] > 1.8


@pytest.mark.parametrize(
    ("settings", "sign"),
    [
        ("rollout.max_new_tokens=1 train.steps=4", "cut_off"),
        ("reward.name=mine.py:constant train.steps=8", "no_signal"),
        *((f"optim.lr=2e-3 train.steps=8 train.seed={seed}", "diverged") for seed in range(2)),
        ("algorithm.loss=stuck.py:clipped rollout.placement=separate train.steps=8", "weight_sync"),
        ("reward.name=mine.py:fragile train.steps=3", "reward_failures"),
    ],
)
def test_the_doctor_names_the_cause(smollm2, tmp_path, settings, sign):
    rewards = "def constant(): return 0.0\ndef fragile(response, answer): return int(response) == int(answer)"
    (tmp_path / "mine.py").write_text(rewards)
    (tmp_path / "stuck.py").write_text(STUCK_SYNC)
    words = command("train", "quickstart", *settings.split(), "eval.sets={}", "checkpoint.enabled=false", "run.dir=run")
    status = subprocess.run(words, cwd=tmp_path).returncode
    subprocess.run(command("doctor", "run"), cwd=tmp_path, check=True)
    signs = [each.sign for each in diagnose(tmp_path / "run").findings]
    assert signs[0] == sign and status == ("weight_sync" in signs)  # in bf16, a diverged model may trip the guard too


def assert_the_adapter_is_the_merged_model(base, final):
    """Up to the merged weights' rounding to bf16. The tests on tiny models compare them in fp32."""
    chats = [row["prompt"] for row in ages.rows("builtin:ages-heldout")[:20]]
    prompts = AutoTokenizer.from_pretrained(base).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    @torch.no_grad()
    def logits(model):
        return torch.stack([model(torch.tensor([ids])).logits[0, -1] for ids in prompts])

    def merged(rounded):
        model = PeftModel.from_pretrained(oracle.load(base), final / "adapter").merge_and_unload()
        for matrix in (weight for weight in model.parameters() if weight.ndim == 2):
            matrix.data = rounded(matrix.data).float()
        return model

    adapted = logits(PeftModel.from_pretrained(oracle.load(base), final / "adapter"))
    models = {
        "final/": oracle.load(final),
        # A CPU without bf16 instructions trains in fp32, and its final/ is not rounded.
        "dithered": merged(lambda matrix: dithered_to_bfloat16(matrix, tuple(map(range, matrix.shape)))),
        "rounded to the nearest": merged(torch.Tensor.bfloat16),
        "the base": oracle.load(base),
    }
    gaps = {name: (logits(model) - adapted).abs().mean().item() for name, model in models.items()}
    print(f"the mean distance of the logits from PEFT's: {gaps}")
    assert max(gaps["final/"], gaps["dithered"]) < min(0.05 * gaps["the base"], gaps["rounded to the nearest"])


def test_resume(smollm2, tmp_path):
    """In bf16 and on every core, where the tiny model's tests have one thread."""
    for folder, steps in [("whole", 4), ("resumed", 2), ("resumed", 4)]:
        settings = ["eval.sets={}", f"train.steps={steps}", f"run.dir={tmp_path / folder}"]
        subprocess.run(command("train", "quickstart", "optim.schedule=constant", *settings), check=True)
    assert results_of(tmp_path / "resumed") == results_of(tmp_path / "whole")
    size = sum(file.stat().st_size for file in (tmp_path / "whole/checkpoints/step_4").iterdir())
    print(f"a checkpoint has {size / 2**30:.2f} GiB")


def test_conversion(smollm2, tmp_path):
    subprocess.run(
        command("convert", "hf-to-megatron", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "a"), check=True
    )
    subprocess.run(command("verify", tmp_path / "a", "parallel.tp=3"), check=True)
    subprocess.run(command("convert", "megatron-to-hf", tmp_path / "a", tmp_path / "b"), check=True)
    for file in smollm2.iterdir():
        assert (
            not (tmp_path / "b" / file.name).exists() or (tmp_path / "b" / file.name).read_bytes() == file.read_bytes()
        )
    assert (tmp_path / "b/model.safetensors").exists()


@pytest.mark.parametrize("layout", ["parallel.tp=3", "parallel.pp=2"])
def test_parity(ranks, smollm2, layout):
    """On text: after random ids, this model's fp32 gradients are themselves uncertain by more than the tolerance."""
    model = oracle.load(smollm2).double()  # in fp32, its own rounding would use up a third of the tolerance
    assert_matches_transformers(ranks, setup_for(smollm2, layout), chat_groups(smollm2), model=model)


@pytest.mark.skipif(not os.environ.get("GSM8K"), reason="set GSM8K to the folder that holds train.jsonl and test.jsonl")
def test_gsm8k(smollm2, tmp_path):
    data = Path(os.environ["GSM8K"])
    (tmp_path / "test.jsonl").write_text("".join((data / "test.jsonl").read_text().splitlines(keepends=True)[:16]))
    paths = [f"data.path={data / 'train.jsonl'}", f"eval.sets.test.path={tmp_path / 'test.jsonl'}"]
    small = ["train.steps=2", "train.prompts_per_step=4", "rollout.max_new_tokens=160"]
    subprocess.run(command("train", "gsm8k", *paths, *small, f"run.dir={tmp_path / 'run'}"), check=True)
    _, *steps = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [row["rollout/reward_failures"] for row in steps] == [0, 0]
    assert all(row["actor/logprob_error"] < 1.06 for row in steps) and "eval/test/accuracy" in steps[-1]
    assert (tmp_path / "run/final/model.safetensors").exists()
