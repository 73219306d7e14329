"""TRL's half of `reference_step`, in a process of its own so that its memory is measured alone."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from rlcore.commands.proofs.jitter import jitter
from tools.reference_step import DTYPE, LR, MODEL, NEW_TOKENS, PROMPTS, SAMPLES, Timing
from tools.trl_options import read_job
from tools.trl_trainer import grpo_trainer, never_stopping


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


def main(folder: Path) -> None:
    (options, job), timer = read_job(folder), StepTimer()
    grpo_trainer(
        options,
        folder,
        model=MODEL,
        dtype=DTYPE,
        rows=[{"prompt": [{"role": "user", "content": text}]} for text in job["questions"]],
        prompts_per_step=PROMPTS,
        reward=reward,
        callback=timer,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        generation_kwargs=never_stopping(options, NEW_TOKENS),
        beta=0.0,
        learning_rate=LR,
    ).train()
    peak = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    (folder / "timing.json").write_text(json.dumps(Timing(timer.seconds, peak / 2**30)._asdict()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
