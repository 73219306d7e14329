"""The time to the first step and the controller's memory for a large task set, at a first start and at a resume.

    python -m tools.million_rows [--rows 1000000] [--against CHECKOUT]

The rows are verl's, in Parquet, with prompts of about 100 tokens. The model is tiny, with SmolLM2's tokenizer. With
--against, the same runs are timed with the rlcore in another checkout, and the ratios are printed.
"""

import argparse
import os
import random
import re
import shutil
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow
from pyarrow.parquet import ParquetWriter
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tools.watched_run import WatchedRun

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_GIB = 2.0
_SETTINGS = ["rollout.engine=builtin", "eval.sets={}", "reward.name=math"]
_TEXT = "a baker has seven rolls and sells three of them to each friend who comes on Monday how many are left"


def write_model(folder: Path) -> None:
    (tokenizer := AutoTokenizer.from_pretrained(TOKENIZER)).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(tokenizer))).save_pretrained(folder)


def write_rows(file: Path, count: int) -> None:
    generator = random.Random(0)

    def row(index: int) -> dict[str, object]:
        question = f"{index}. {' '.join(generator.choices(_TEXT.split(), k=generator.randint(30, 100)))}?"
        return {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": str(index % 997)},
            "extra_info": {"index": index, "question": question},
        }

    with ParquetWriter(file, pyarrow.Table.from_pylist([row(0)]).schema) as writer:
        for start in range(0, count, 250_000):
            writer.write_table(pyarrow.Table.from_pylist(list(map(row, range(start, min(start + 250_000, count))))))


class Start(NamedTuple):
    seconds: float  # until its first step has ended
    gib: float  # the controller's peak resident memory


def measure(folder: Path, checkout: Path, model: Path, rows: Path, count: int) -> tuple[Start, Start]:
    """A run of one step with an empty cache, and then its resume for a second step."""
    folder.mkdir()
    os.environ.update(PYTHONPATH=str(checkout), RLCORE_ROW_CACHE=str(folder / "cache"))
    recipe = ["quickstart", f"model.path={model}", f"data.path={rows}", *_SETTINGS]
    began = time.monotonic()
    with closing(WatchedRun(folder / "job", [*recipe, "train.steps=1"])) as run:
        first = _watch(run, began, 1, f"of {count} tasks")
        began = time.monotonic()
        run.start("train.steps=2")
        resumed = _watch(run, began, 2, "resume  after step 1")
    shutil.rmtree(folder)
    return first, resumed


def _watch(run: WatchedRun, began: float, step: int, expected_output: str) -> Start:
    seconds, peak_kib = None, 0
    while run.process.poll() is None:
        with suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.process.pid}/status").read_text()):
                peak_kib = max(peak_kib, int(found[1]))
        if seconds is None and f"step {step}/{step} " in run.output:
            seconds = time.monotonic() - began
        time.sleep(0.05)
    if run.process.returncode or seconds is None or expected_output not in run.output:
        sys.exit(f"FAILED: {run.output}")
    return Start(seconds, peak_kib / 2**20)


def _report(label: str, first: Start, resumed: Start) -> None:
    times = f"{first.seconds:6.1f} s to the first step  {resumed.seconds:6.1f} s at a resume"
    print(f"{label}  {times}  {max(first.gib, resumed.gib):.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout of rlcore to compare with")
    options, firsts = parser.parse_args(), []
    if options.against and not (options.against / "rlcore" / "__main__.py").is_file():
        parser.error(f"{options.against} is not a checkout of rlcore")
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name, "measured"), Path(name, "rows.parquet")
        write_model(model := Path(name, "model"))
        for count in (options.rows // 10, options.rows):
            write_rows(rows, count)
            first, resumed = measure(folder, Path(__file__).resolve().parents[1], model, rows, count)
            _report(f"{count:>9,} rows", first, resumed)
            firsts.append(first.seconds)
        growth = firsts[1] / firsts[0]
        print(f"10 times the rows take {growth:.1f} times as long")
        if options.against:
            their_first, their_resumed = measure(folder, options.against.resolve(), model, rows, options.rows)
            _report(f"{options.rows:>9,} rows with {options.against}", their_first, their_resumed)
            ratios = their_first.seconds / first.seconds, their_resumed.seconds / resumed.seconds
            print(f"this checkout is {ratios[0]:.1f} times as fast at a first start, and {ratios[1]:.1f} at a resume")
    if max(first.gib, resumed.gib) >= MAX_GIB or growth > 10:
        sys.exit(f"FAILED: the controller must stay under {MAX_GIB:g} GiB, and the time grow no faster than the rows")


if __name__ == "__main__":
    main()
