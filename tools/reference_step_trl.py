"""TRL's half of `reference_step`, in a process of its own so that its memory is measured alone."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rlcore.commands.proofs.jitter import jitter
from tools.reference_step import DTYPE, LR, MODEL, NEW_TOKENS, PROMPTS, SAMPLES, Timing


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)


def reward(completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **_: Any) -> list[float]:
    assert len(completions) == PROMPTS * SAMPLES and {len(ids) for ids in completion_ids} == {NEW_TOKENS}
    return [jitter(messages[0]["content"]) for messages in completions]


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    config = GRPOConfig(
        output_dir=str(job_file.parent / "trl"),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # autocast on top of bf16 weights only costs time
        gradient_checkpointing=False,
        per_device_train_batch_size=job["microbatch"],
        gradient_accumulation_steps=PROMPTS * SAMPLES // job["microbatch"],
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        beta=0.0,
        learning_rate=LR,
        max_steps=len(job["questions"]) // PROMPTS,
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    timer = StepTimer()
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE, attn_implementation=job["attention"]),
        processing_class=AutoTokenizer.from_pretrained(MODEL, padding_side="left"),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in job["questions"]]),
        callbacks=[timer],
    ).train()
    peak = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    job_file.with_suffix(".result").write_text(json.dumps(Timing(timer.seconds, peak / 2**30)._asdict()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
