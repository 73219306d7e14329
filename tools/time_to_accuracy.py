"""Time rlcore and TRL from the command to 90% held-out accuracy on the quick start's task, at equal settings.

    python -m tools.time_to_accuracy --trl-python .venv-vllm/bin/python

Both get the quick start's recipe, and the same prompts in each step. A run ends at its first evaluation that reaches
the accuracy. Exits with 1 if rlcore's mean time is over a third of TRL's, or if one of its runs never gets there.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlcore.config.load import load_recipe
from rlcore.config.schema import Recipe
from rlcore.data.order import Order
from rlcore.data.sources import read_rows
from rlcore.run.log import read_metrics
from tools.reference_step import DTYPE
from tools.trl_options import TrlOptions, add_trl_flags, chosen_trl_options, start_trl

MAX_SHARE = 1 / 3
# The start counts here, and compiling vLLM takes longer than it saves.
TRL_FASTEST = TrlOptions(generation="vllm", attention="sdpa", microbatch=8)
ACCURACY = "eval/heldout/accuracy"
_POLL_SECONDS = 0.1


class Finish(NamedTuple):
    """A run's first evaluation that reaches the accuracy, or else its last."""

    seconds: float
    step: int
    accuracy: float
    has_reached: bool

    def __str__(self) -> str:
        remark = "" if self.has_reached else ", which is short of the goal"
        return f"{self.seconds:6.1f} s, {self.accuracy:.0%} at step {self.step}{remark}"


def time_until(accuracy: float, start: Callable[[Path], "subprocess.Popen[bytes]"]) -> Finish:
    """One clock for both: from the start of the process until its folder's metrics show the accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        began, process = time.perf_counter(), start(Path(folder))
        try:
            return _watch(process, Path(folder), began, accuracy)
        finally:
            process.terminate()
            process.wait()


def _watch(process: "subprocess.Popen[bytes]", folder: Path, began: float, accuracy: float) -> Finish:
    seen: list[Finish] = []
    while True:
        status = process.poll()  # before the reading, which then misses nothing that an ended run wrote
        for row in [row for row in read_metrics(folder).rows if ACCURACY in row][len(seen) :]:
            seen.append(Finish(time.perf_counter() - began, row["step"], row[ACCURACY], row[ACCURACY] >= accuracy))
            if seen[-1].has_reached:
                return seen[-1]
        if status is not None:
            if status or not seen:
                sys.exit(f"error: a run ended with status {status}, after {len(seen)} evaluations")
            return seen[-1]
        time.sleep(_POLL_SECONDS)


def start_rlcore(overrides: list[str], folder: Path) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, "-m", "rlcore", "train", "quickstart", *overrides, f"run.dir={folder}"])


def trl_job(recipe: Recipe) -> dict[str, Any]:
    """The recipe in TRL's terms."""
    algorithm, optim, train = recipe.algorithm, recipe.optim, recipe.train
    assert (algorithm.name, algorithm.aggregation, recipe.reward.name) == ("grpo", "token", "exact")
    assert (optim.schedule, optim.warmup_steps, train.minibatches, train.update_epochs) == ("constant", 0, 1, 1)
    rows, held_out = (
        [{"prompt": row["prompt"], "answer": row["answer"]} for _, row in read_rows(data, "data")]
        for data in (recipe.data, recipe.eval.sets["heldout"])
    )
    order = Order(len(rows), train.seed)
    settings = {
        "model": recipe.model.path,
        "dtype": recipe.model.dtype,
        "rows": [rows[order.row_at(draw)] for draw in range((train.steps or 0) * train.prompts_per_step)],
        "prompts_per_step": train.prompts_per_step,
        "num_generations": algorithm.group_size,
        "max_completion_length": recipe.rollout.max_new_tokens,
        "temperature": recipe.rollout.temperature,
        "loss_type": "dapo",  # TRL's name for the clipped loss as a mean over all of the step's tokens
        "scale_rewards": "group",
        "epsilon": algorithm.clip_low,
        "epsilon_high": algorithm.clip_high,
        "beta": algorithm.kl_coef,
        "learning_rate": optim.lr,
        "lr_scheduler_type": optim.schedule,
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.clip_grad or 0.0,
        "seed": train.seed,
    }
    return {"settings": settings, "held_out": held_out, "every": recipe.eval.every, "metric": ACCURACY}


def verdict(ours: list[Finish], theirs: list[Finish]) -> tuple[str, bool]:
    """A run of TRL that falls short counts with the time that it has taken, which is less than it would need."""
    if not all(finish.has_reached for finish in ours):
        return "a run of rlcore never reached the accuracy", False
    mine, trls = (fmean(finish.seconds for finish in side) for side in (ours, theirs))
    share = f"{'' if all(finish.has_reached for finish in theirs) else 'under '}{mine / trls:.2f}"
    text = f"rlcore takes {share} of TRL's mean time, {mine:.0f} s against {trls:.0f}; the goal is {MAX_SHARE:.2f}"
    return text, mine / trls <= MAX_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--accuracy", type=float, default=0.9, help="the share of held-out rows that ends a run")
    # With the quick start's own 12, one more wrong answer at step 12 would double a run's time.
    parser.add_argument("--eval-every", type=int, default=4, help="steps between evaluations")
    parser.add_argument("--engine", default="auto", choices=["auto", "builtin", "vllm"], help="rlcore's rollout.engine")
    parser.add_argument("--no-trl", action="store_true", help="time only rlcore, in an environment without TRL")
    add_trl_flags(parser, TRL_FASTEST)
    flags = parser.parse_args()
    if not 0 < flags.accuracy <= 1 or flags.eval_every < 1 or min(flags.seeds) < 0:
        parser.error("--accuracy must be above 0 and at most 1, --eval-every at least 1, and --seeds at least 0")
    options = None if flags.no_trl else chosen_trl_options(parser, flags)
    common = [f"model.dtype={DTYPE}", f"eval.every={flags.eval_every}", f"rollout.engine={flags.engine}"]
    finishes: dict[str, list[Finish]] = {"rlcore": [], "TRL": []}
    lines = []
    for seed in flags.seeds:  # they take turns, so that a drift in the machine's speed meets both
        overrides = [*common, "checkpoint.enabled=false", f"train.seed={seed}"]
        starts = {"rlcore": partial(start_rlcore, overrides)}
        if options:
            job = trl_job(load_recipe("quickstart", overrides))
            starts["TRL"] = partial(start_trl, "tools.time_to_accuracy_trl", options, job)
        for name, start in starts.items():
            finishes[name].append(finish := time_until(flags.accuracy, start))
            lines.append(f"seed {seed}, {name:7}{finish}")
            print(lines[-1], flush=True)
    print(f"\nTo {flags.accuracy:.0%}, in {DTYPE}:", *lines, sep="\n")
    if not options:
        return int(not all(finish.has_reached for finish in finishes["rlcore"]))
    text, is_met = verdict(finishes["rlcore"], finishes["TRL"])
    print(f"TRL ran with {options}\n{text}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
