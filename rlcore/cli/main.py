"""The `rlcore` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from rlcore.cli.commands import parse
from rlcore.cluster.watchdog import watched_rank
from rlcore.core.endings import run_to_its_end
from rlcore.core.errors import UserError
from rlcore.core.imports import heavy_imports
from rlcore.core.torchrun import hosts_controller, started_by_torchrun

_WITH_RANKS = ("train", "eval", "verify", "selftest")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # prompts and replies are printed in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with watched_rank():  # a rank may freeze while it imports, or while it reads the data
        return run_to_its_end(lambda: _run(options)).status


def _run(options: argparse.Namespace) -> None:
    if options.command not in _WITH_RANKS and started_by_torchrun():
        raise UserError(f"{options.command} runs in one process; start it without torchrun")
    if hosts_controller():
        options.run(options)
    elif not options.print_config:  # only rank 0 reads the recipe, the data and the reward
        with heavy_imports():
            from rlcore.cluster.launch import serve

        serve()
