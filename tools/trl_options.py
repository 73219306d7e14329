"""Which of TRL's fast options a race uses, and the command that starts TRL with them. This file does not import TRL."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

_ENVIRONMENT = {
    # rlcore makes glibc keep freed memory, so TRL gets the same.
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_MMAP_MAX_": "0",
    # TRL and vLLM would report their use, and vLLM would look for a route to a public DNS server.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    # vLLM shares TRL's process and its cores.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


class TrlOptions(NamedTuple):
    generation: str
    attention: str
    microbatch: int
    compile: bool = False
    liger: bool = False
    python: str = sys.executable

    def __str__(self) -> str:
        extras = ["torch.compile"] * self.compile + ["Liger"] * self.liger
        chosen = [f"{self.generation} generation", f"{self.attention} attention", f"micro-batches of {self.microbatch}"]
        return ", ".join(chosen + extras)


def add_trl_flags(parser: argparse.ArgumentParser, fastest: TrlOptions) -> None:
    group = parser.add_argument_group("TRL's options", f"The defaults are the fastest that were tried: {fastest}.")
    group.add_argument(
        "--trl-generation",
        default=fastest.generation,
        choices=["vllm", "vllm-compiled", "continuous", "static", "plain"],
        help="colocated vLLM, or transformers with continuous batching, a static cache or neither",
    )
    group.add_argument("--trl-attention", default=fastest.attention, choices=["eager", "sdpa"])
    group.add_argument("--trl-microbatch", type=int, default=fastest.microbatch, choices=[1, 2, 4, 8, 16, 32])
    group.add_argument(
        "--trl-compile", action=argparse.BooleanOptionalAction, default=fastest.compile, help="compile the update"
    )
    group.add_argument("--trl-liger", action="store_true", help="needs a GPU and liger-kernel")
    group.add_argument("--trl-python", default=fastest.python, help="the Python of TRL's environment, if not this one")


def chosen_trl_options(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> TrlOptions:
    """A package that is missing ends the command now, and not after rlcore's half of the race."""
    options = TrlOptions(*(getattr(flags, f"trl_{name}") for name in TrlOptions._fields))
    for package in ["trl"] + ["vllm"] * options.generation.startswith("vllm") + ["liger_kernel"] * options.liger:
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
        try:
            is_missing = subprocess.run([options.python, "-c", probe]).returncode
        except OSError as error:
            parser.error(f"cannot run {options.python}: {error.strerror}")
        if is_missing:
            parser.error(f"{options.python} has no {package}; --trl-python names another, as `make bench` does")
    return options


def start_trl(module: str, options: TrlOptions, job: dict[str, Any], folder: Path) -> "subprocess.Popen[bytes]":
    """TRL has a process of its own, so that its memory and its start are measured alone."""
    (folder / "job.json").write_text(json.dumps([options, job]))
    return subprocess.Popen([options.python, "-m", module, folder], env=os.environ | _ENVIRONMENT)


def read_job(folder: Path) -> tuple[TrlOptions, dict[str, Any]]:
    options, job = json.loads((folder / "job.json").read_text())
    return TrlOptions(*options), job
