"""The controller's own CPU time and memory in a step of a cluster's size. Only the ranks are stand-ins.

    python -m tools.controller_cost [--prompts 32 512] [key=value ...]

A step has 16 replies of 8,000 tokens to each prompt; 512 prompts make 65 million tokens. Each size runs for two steps
in a process of its own, without a store and with one. The time leaves out the stand-ins, the reward's process, and one
decoding of each reply, which overlaps generation. Exits with 1 if a figure is over its limit.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from rlcore.chat.format import ChatFormat
from rlcore.run.train import claimed_run, loop
from tools.stand_in_cluster import StandInLauncher, Workload, stand_in_recipe, stand_ins_cpu_seconds

TOKENS, SAMPLES, STEPS = 8_000, 16, 2
MAX_SECONDS, MAX_MIB, MAX_STORE_FACTOR = 0.42, 50.0, 2.0  # the first two for a million tokens


class Cost(NamedTuple):
    """For a million tokens of a step."""

    seconds: float
    decoding_seconds: float
    mib: float
    decodings: float  # of each reply


def measure(prompts: int, overrides: Sequence[str], has_store: bool) -> Cost:
    decode, decodings = ChatFormat.decode, list[float]()

    def timed_decode(chat: ChatFormat, ids: Any) -> str:
        began = time.thread_time()
        text = decode(chat, ids)
        decodings.append(time.thread_time() - began)
        return text

    launcher = StandInLauncher(Workload(lambda _: TOKENS, TOKENS, max_batch_size=4))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        store = [f"buffer.store={folder}/store.jsonl"] if has_store else []
        recipe = stand_in_recipe(Path(folder), prompts, TOKENS, f"train.steps={STEPS}", *store, *overrides)
        with claimed_run(recipe, "cost", launcher) as run:
            start = run.find_start()
            assert start
            with run.session(start) as session, patch.object(ChatFormat, "decode", timed_decode):
                Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
                memory, began = _mib("VmRSS"), time.process_time() - stand_ins_cpu_seconds()
                loop(session)
                seconds, memory = time.process_time() - stand_ins_cpu_seconds() - began, _mib("VmHWM") - memory
    replies, millions = STEPS * prompts * SAMPLES, prompts * SAMPLES * TOKENS / 1e6
    once = sum(decodings) * replies / len(decodings)
    return Cost(
        (seconds - once) / STEPS / millions, once / STEPS / millions, memory / millions, len(decodings) / replies
    )


def _mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", metavar="key=value", nargs="*")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 512])
    options, has_failed = parser.parse_intermixed_args(arguments), False
    print("for a million tokens:   CPU s     MiB  decoding s  decodings   with a store: CPU s     MiB")
    for prompts in options.prompts:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
            plain, stored = (processes.apply(measure, (prompts, options.overrides, each)) for each in (False, True))
        figures = f"{plain.seconds:8.3f}{plain.mib:8.1f}{plain.decoding_seconds:12.3f}{plain.decodings:11.1f}"
        print(
            f"{prompts * SAMPLES * TOKENS / 1e6:5.1f} million tokens {figures}{stored.seconds:22.3f}{stored.mib:8.1f}"
        )
        is_over = plain.seconds > MAX_SECONDS or max(plain.mib, stored.mib) > MAX_MIB
        has_failed |= is_over or stored.seconds > MAX_STORE_FACTOR * plain.seconds
    if has_failed:
        print(f"FAILED: the limits are {MAX_SECONDS} s, {MAX_MIB:g} MiB, and {MAX_STORE_FACTOR:g} times with a store")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
