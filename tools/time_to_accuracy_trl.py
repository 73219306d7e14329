"""TRL's half of `time_to_accuracy`. Its start is timed, so it imports nothing heavy of rlcore's."""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from tools.trl_options import read_job
from tools.trl_trainer import greedy_replies, grpo_trainer


def exact(replies: list[str], answers: list[str]) -> list[float]:
    return [float(reply.strip() == answer) for reply, answer in zip(replies, answers, strict=True)]


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    return exact([messages[0]["content"] for messages in completions], answer)


class Evaluation(TrainerCallback):
    """At the steps at which rlcore evaluates, and into a file like rlcore's."""

    trainer: Any

    def __init__(self, job: dict[str, Any], file: Path) -> None:
        self._job, self._file = job, file

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._evaluate(0)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        print(f"TRL's step {state.global_step}: {time.perf_counter() - self._began:.1f} s", flush=True)
        if state.global_step % self._job["every"] == 0 or state.global_step == state.max_steps:
            self._evaluate(state.global_step)

    def _evaluate(self, step: int) -> None:
        rows, began = self._job["held_out"], time.perf_counter()
        replies = greedy_replies(self.trainer, [row["prompt"] for row in rows])
        accuracy = fmean(exact(replies, [row["answer"] for row in rows]))
        print(f"TRL's accuracy at step {step}: {accuracy:.0%}, in {time.perf_counter() - began:.1f} s", flush=True)
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, self._job["metric"]: accuracy}) + "\n")


def main(folder: Path) -> None:
    options, job = read_job(folder)
    evaluation = Evaluation(job, folder / "metrics.jsonl")
    # rlcore has fp32 master weights. Without them, bf16 would round most of TRL's updates away at this learning rate.
    evaluation.trainer = grpo_trainer(
        options, folder, reward=reward, callback=evaluation, master_weights=True, **job["settings"]
    )
    evaluation.trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
