"""SFT and DPO on SmolLM2 take the same steps as TRL's trainers."""

import subprocess

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.runs import command, read_jsonl, write_jsonl

pytestmark = [pytest.mark.accept, pytest.mark.timeout(1800)]
STEPS, LR = 3, 2e-6
PAIRS = [
    ("What is the capital of Peru?", "Lima.", "I believe that it is Cusco, high in the Andes."),
    ("Write a line about rain.", "Soft rain taps the window,\nand the street lamps blur.", "No."),
    ("17 + 26 = ?", "17 + 26 = 43", "17 + 26 = 33"),
    ("Say thank you in German and in Japanese.", "Danke schön, and ありがとう.", "Merci beaucoup."),
]


def losses_of_trl(name, model, folder):
    """It gets rendered text: from a chat it would also score the newline after the token that ends the turn."""
    import trl
    from datasets import Dataset

    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for question, chosen, rejected in PAIRS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        replies = {"completion": chosen} if name == "sft" else {"chosen": chosen, "rejected": rejected}
        rows.append({"prompt": prompt} | replies)
    config = (trl.SFTConfig if name == "sft" else trl.DPOConfig)(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(rows),
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(model, dtype="float32") for _ in range(2))
    common = {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = trl.SFTTrainer(policy, **common) if name == "sft" else trl.DPOTrainer(policy, reference, **common)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_losses(smollm2, tmp_path, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    rows = [{"prompt": prompt, "response": good, "chosen": good, "rejected": bad} for prompt, good, bad in PAIRS]
    settings = [f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", f"train.prompts_per_step={len(rows)}"]
    settings += ["model.dtype=float32", f"train.steps={STEPS}", f"optim.lr={LR}", "optim.schedule=constant"]
    subprocess.run(command("train", name, *settings, f"run.dir={tmp_path / 'run'}"), check=True)
    ours = [row["actor/loss"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")]
    theirs = losses_of_trl(name, smollm2, tmp_path / "trl")
    print(f"{name}: {ours}; TRL: {theirs}")
    assert ours == pytest.approx(theirs, abs=1e-3) and ours[0] - ours[-1] > 0.05
