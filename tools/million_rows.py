"""The controller's memory and the time to the first step, as a task set grows to a million rows.

    python -m tools.million_rows [--rows 1000000]

The rows are verl's, in Parquet, with prompts of about 100 tokens. The model is tiny, with SmolLM2's tokenizer.
"""

import argparse
import random
import re
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pyarrow
from pyarrow.parquet import ParquetWriter
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tools.watched_run import WatchedRun

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_GIB = 2.0
_SETTINGS = ["train.steps=1", "rollout.engine=builtin", "eval.sets={}", "checkpoint.enabled=false", "reward.name=math"]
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


def measure(folder: Path, model: Path, count: int) -> tuple[float, float]:
    """The seconds until the first step has ended, and the controller's peak resident GiB."""
    write_rows(file := folder / f"{count}.parquet", count)
    arguments = ["quickstart", f"model.path={model}", f"data.path={file}", *_SETTINGS]
    start, seconds, peak = time.monotonic(), None, 0
    with closing(WatchedRun(folder / str(count), arguments)) as run:
        while run.process.poll() is None:
            with suppress(OSError):
                peak = max(
                    [
                        peak,
                        *map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.process.pid}/status").read_text())),
                    ]
                )
            if seconds is None and (run.run_dir / "metrics.jsonl").exists():
                seconds = time.monotonic() - start
            time.sleep(0.05)
        if run.process.returncode or seconds is None or f"of {count} tasks" not in run.output:
            sys.exit(f"FAILED: {run.output}")
    return seconds, peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    most, results = parser.parse_args().rows, []
    with tempfile.TemporaryDirectory() as name:
        write_model(model := Path(name, "model"))
        for count in (most // 100, most // 10, most):
            results.append(measure(Path(name), model, count))
            print(f"{count:>9,} rows  {results[-1][0]:6.1f} s to the first step  {results[-1][1]:.2f} GiB", flush=True)
    (few, _), (some, _), (all_of_them, gib) = results
    print(f"10 times the rows take {all_of_them / some:.1f} times as long")
    early, late = (some - few) / (0.09 * most), (all_of_them - some) / (0.9 * most)
    print(f"a further row takes {1e6 * early:.0f} us, and then {1e6 * late:.0f} us")
    if gib >= MAX_GIB or all_of_them > 10 * some:
        sys.exit(f"FAILED: the controller must stay under {MAX_GIB:g} GiB, and the time grow no faster than the rows")


if __name__ == "__main__":
    main()
