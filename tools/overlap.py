"""Measure what asynchronous training gains, with one core generating and one training.

    python -m tools.overlap [--steps 16] [--median-tokens 24]

Every run does the same work: SmolLM2-135M on the quick start's prompts, with replies whose lengths have a long tail.
Throughput counts all steps, so the asynchronous run pays for filling and draining its queue. Exits with 1 if it gains
less than 1.6 times. That needs generation to take about as long as the update; --median-tokens sets the balance.
"""

import argparse
import math
import random
import sys

from rlcore.workflows import Episode
from tools.command_runs import Rows, mean, throughput, timed_run

MIN_GAIN = 1.6
PROMPTS, SAMPLES, STALENESS = 4, 2, 2
LONGEST = 8  # a reply's limit, in medians


def long_tailed(episode: Episode, median: int) -> None:
    """A workflow of one turn. Its length is log-normal, and follows from the prompt's draw."""
    length = random.Random(episode.seed).lognormvariate(math.log(median), 1.0)
    episode.generate(max_new_tokens=math.ceil(length))


def run(steps: int, median: int, *changes: str) -> Rows:
    most = LONGEST * median
    workflow = f"workflow.name={__file__}:long_tailed", f"workflow.args.median={median}", f"workflow.max_tokens={most}"
    return timed_run(steps, PROMPTS, SAMPLES, most, *workflow, "rollout.placement=separate", *changes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--median-tokens", type=int, default=24, help="of a reply")
    options = parser.parse_args()
    cases = {"synchronous": 0, f"staleness {STALENESS}": STALENESS}
    print(f"{'':26}tokens/s  s/step  update  trainer waits  engine waits")
    results = []
    for name, staleness in cases.items():
        rows = run(options.steps, options.median_tokens, "parallel.threads=1", f"rollout.max_staleness={staleness}")
        results.append(rows)
        step, update, *waits = (
            mean(rows, f"time/{each}") for each in ("step", "update", "trainer_wait", "engine_wait")
        )
        print(f"{name:26}{throughput(rows):8.1f}{step:8.2f}{update:8.2f}{waits[0]:15.2f}{waits[1]:14.2f}", flush=True)
    gain = throughput(results[1]) / throughput(results[0])
    print(f"asynchronous: {gain:.2f} times the synchronous throughput")
    return int(gain < MIN_GAIN)


if __name__ == "__main__":
    sys.exit(main())
