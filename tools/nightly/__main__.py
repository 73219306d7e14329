"""Train random models at each size, layout, algorithm and engine that fits here, and compare with earlier nights.

    python -m tools.nightly [--size small|full] [--output nightly] [--only REGEX] [key=value ...]

Each night gets a folder with results.json, scaling.png and each case's log. Exits with 1 if a case fails, or is worse
than the median of its last five good results on the same hardware. Overrides apply to every case:
reward.args.delay=0.05 injects a slowdown. The night also runs the controller's two benchmarks on stand-in ranks.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from rlcore.core.files import write_json
from rlcore.core.version import __version__
from rlcore.families.registry import read_architecture
from rlcore.formats.hf_folder import WEIGHTS_FILE
from rlcore.formats.random_model import write_random_model
from rlcore.run.log import read_metrics
from tools.nightly import history, plots
from tools.nightly.history import Result
from tools.nightly.matrix import SIZES, Case, Machine, Size, cases
from tools.random_model import write_word_tokenizer
from tools.shapes import SHAPES
from tools.watched_run import TORCHRUN

_MEDIANS = {"tokens_per_second": "perf/tokens_per_second", "mfu": "perf/mfu", "sync_seconds": "time/weight_sync"}
_BENCHMARKS = ("controller_cost", "replica_balance")  # modules of tools/, which have fixed limits of their own


def run_case(case: Case, settings: list[str], scratch: Path, log: Path) -> Result:
    if not (scratch / case.shape / WEIGHTS_FILE).exists():
        config = SHAPES[case.shape]
        write_random_model(config, read_architecture(config, "config.json"), scratch / case.shape, torch.bfloat16)
        write_word_tokenizer(scratch / case.shape, config["vocab_size"])
    torchrun = [*TORCHRUN, f"--nproc-per-node={case.ranks}"]
    command = [sys.executable, *torchrun * (case.ranks > 1), "-m", "rlcore", "train", "quickstart", "launcher=torchrun"]
    shutil.rmtree(run := scratch / "run", ignore_errors=True)
    with log.open("a") as output:  # the run's own deadlines end a hang
        status = subprocess.run([*command, *settings, f"run.dir={run}"], stdout=output, stderr=output).returncode
    if status:
        return {"error": next(iter(re.findall(r"^error: (.*)", log.read_text(), re.MULTILINE)), f"status {status}")}
    _, *rows = read_metrics(run).rows
    last = {"peak_memory_gib": rows[-1]["perf/peak_memory_gib"], "final_reward": rows[-1]["rollout/reward"]}
    return {name: median(row[metric] for row in rows) for name, metric in _MEDIANS.items()} | last


def run_benchmark(name: str, log: Path) -> bool:
    """Whether it has kept its limits."""
    with log.open("w") as output:
        status = subprocess.run([sys.executable, "-m", f"tools.{name}"], stdout=output, stderr=output).returncode
    print(f"{name}{': FAILED' if status else ''}\n{log.read_text()}", flush=True)
    return not status


def write_rows(size: Size, file: Path) -> None:
    prompts = (" ".join(f"w{2 + (row * 37 + at * at) % 997}" for at in range(size.prompt_tokens)) for row in range(64))
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def described(result: Result) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    figures = "{tokens_per_second:8,.0f} tokens/s  MFU {mfu:4.0%}  {peak_memory_gib:.2f} GiB  sync {sync_seconds:.3f} s"
    alarms = "".join(f"  REGRESSION: {each}" for each in result["regressions"])
    return f"{figures.format(**result)}  reward {result['final_reward']:.2f}{alarms}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", metavar="key=value", nargs="*")
    parser.add_argument("--size", choices=SIZES, help="by default, full with GPUs and small without")
    parser.add_argument("--output", type=Path, default=Path("nightly"), help="it holds the earlier nights too")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="the cases whose name has this")
    parser.add_argument("--tolerance", type=float, default=0.25, help="of tokens/s and memory (default: 0.25)")
    options, machine, results = parser.parse_intermixed_args(arguments), Machine.found(), dict[Case, Result]()
    size_name = options.size or ("full" if machine.is_gpu else "small")
    size, earlier = SIZES[size_name], history.earlier_results(options.output, machine.name, size_name)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(size, (scratch := Path(folder)) / "rows.jsonl")
        chosen = [case for case in cases(size, machine, scratch) if options.only.search(case.name)]
        benchmarks = list(filter(options.only.search, _BENCHMARKS))
        if not chosen and not benchmarks:
            parser.error(f"no case of size {size_name} fits {machine.name} and matches --only")
        options.output.mkdir(parents=True, exist_ok=True)
        night = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=options.output))
        night.chmod(0o755)
        print(f"{len(chosen)} case(s) on {machine.name}, {sum(c.name in earlier for c in chosen)} with earlier results")
        for case in chosen:
            settings, log = case.settings(size, machine, scratch), night / f"{case.name.replace('/', '_')}.log"
            for _ in range(2):  # a busy moment of the machine is no regression
                result = run_case(case, [*settings, *options.overrides], scratch, log)
                result["regressions"] = history.regressions(result, earlier.get(case.name, []), options.tolerance)
                if not result["regressions"]:
                    break
            results[case] = result
            print(f"{case.name:40}{described(result)}", flush=True)
    head = {"format": history.FORMAT_VERSION, "hardware": machine.name, "size": size_name, "rlcore": __version__}
    write_json(head | {"cases": {case.name: each for case, each in results.items()}}, night / "results.json")
    if results:
        plots.draw(results, machine.name, night / "scaling.png")
    passed = [run_benchmark(name, night / f"{name}.log") for name in benchmarks]
    print(f"The results are in {night}")
    return int(not all(passed) or any("error" in result or result["regressions"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
