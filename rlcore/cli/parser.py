"""The commands and their options."""

import argparse
import re
from collections.abc import Callable, Sequence

from rlcore.cli import commands
from rlcore.core.urls import without_passwords
from rlcore.core.version import __version__

_MOST = 2**20
_RECIPE = "a YAML file, or a shipped recipe such as quickstart"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # Overrides may stand on either side of a flag, and argparse takes only one run of them.
    options, rest = parser.parse_known_args(arguments)
    if "overrides" in options:
        if unknown := [word for word in rest if word.startswith("-")]:
            parser.error(f"unknown option {without_passwords(unknown[0])}; settings are written key=value")
        options.overrides = options.overrides + rest
    elif rest:
        parser.error(f"{options.command} does not take {without_passwords(rest[0])}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlcore", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=f"rlcore {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[argparse.Namespace], None], purpose: str) -> argparse.ArgumentParser:
        own = subparsers.add_parser(run.__name__.removeprefix("run_"), help=purpose, allow_abbrev=False)
        own.set_defaults(run=run, print_config=False)
        return own

    _train(command(commands.run_train, "train a model by a recipe"))
    _check(command(commands.run_check, "check a recipe's data and rewards, without weights"))
    _eval(command(commands.run_eval, "evaluate a model, a run or checkpoints"))
    _doctor(command(commands.run_doctor, "say why a run does not learn"))
    _sweep(command(commands.run_sweep, "train with several settings, and rank them"))
    _studio(command(commands.run_studio, "build recipes and watch runs in a browser"))
    _plan(command(commands.run_plan, "list the layouts that fit some GPUs"))
    _takes_a_recipe(command(commands.run_rehearse, "try a cluster's recipe on this machine's CPUs"), "parallel.tp=4")
    _verify(command(commands.run_verify, "compare Megatron and the engine with transformers"))
    _takes_overrides(command(commands.run_selftest, "prove this installation on its devices"), "ray.address=auto")
    _convert(command(commands.run_convert, "convert a model's format"))
    return parser


def _takes_overrides(own: argparse.ArgumentParser, example: str) -> None:
    own.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=f"for example {example}")


def _takes_a_recipe(own: argparse.ArgumentParser, example: str) -> None:
    own.add_argument("recipe", metavar="RECIPE", help=_RECIPE)
    _takes_overrides(own, example)


def _train(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "train.steps=10")
    own.add_argument("--print-config", action="store_true", help="print every setting, and do not train")


def _check(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "data.path=mine.csv")
    own.add_argument("--show", type=_count, default=1, metavar="N", help="prompts to print of each set (default: 1)")
    tried = "answers of each set to try the reward on (default: 200)"
    own.add_argument("--try", type=_count, default=200, dest="tried", metavar="N", help=tried)


def _eval(own: argparse.ArgumentParser) -> None:
    own.add_argument("target", metavar="RECIPE|RUN_DIR", help="or a checkpoint, or a model")
    _takes_overrides(own, "eval.sets.test.path=test.jsonl")
    which = "steps, start, best, final, all, or paths"
    own.add_argument("--checkpoint", action="append", default=[], metavar="A,B", help=which)
    own.add_argument("--output", metavar="DIR", help="a new or empty folder (default: under evals/)")


def _doctor(own: argparse.ArgumentParser) -> None:
    own.add_argument("run_dir", metavar="RUN_DIR", help="the folder of a live or an ended run")
    own.add_argument("--json", action="store_true", help="print JSON, for scripts")


def _sweep(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "optim.lr=1e-6,1e-5, or the range optim.lr=1e-6..1e-4:log; run.dir names the sweep's folder")
    own.add_argument("--trials", type=_positive, metavar="N", help="random trials (default: the whole grid)")
    own.add_argument("--seed", type=_count, default=0, metavar="N", help="of the random search (default: 0)")
    own.add_argument("--metric", metavar="NAME", help="to rank by (default: the first evaluation set's reward)")
    own.add_argument("--goal", choices=["max", "min"], help="by default min for a loss, a time or memory")


def _studio(own: argparse.ArgumentParser) -> None:
    own.add_argument("folder", metavar="FOLDER", nargs="?", default="runs", help="that holds the runs (default: runs)")
    own.add_argument("--port", type=_positive, default=8501, metavar="N", help="on 127.0.0.1 (default: 8501)")


def _plan(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "model=qwen3_8b")
    own.add_argument("--devices", type=_positive, required=True, metavar="N", help="GPUs in all")
    own.add_argument("--memory", type=_size, required=True, metavar="GIB", help="of each")
    own.add_argument("--per-node", type=_positive, default=8, metavar="N", help="GPUs of a node (default: 8)")
    longest = "the longest (default: data.max_prompt_tokens, or 512)"
    own.add_argument("--prompt-tokens", type=_positive, metavar="N", help=longest)
    own.add_argument("--reply-tokens", type=_positive, metavar="N", help="the longest (default: the recipe's limit)")
    own.add_argument("--show", type=_positive, default=12, metavar="N", help="layouts to list (default: 12)")


def _verify(own: argparse.ArgumentParser) -> None:
    own.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder")
    _takes_overrides(own, "parallel.tp=2")


def _convert(own: argparse.ArgumentParser) -> None:
    own.add_argument("direction", choices=["hf-to-megatron", "megatron-to-hf"])
    own.add_argument("source", metavar="SRC", help="a model, a checkpoint, or a run folder for its newest")
    own.add_argument("destination", metavar="DST", help="a new or empty folder")
    _takes_overrides(own, "model.families.NAME=file.py:function")
    own.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default, the source's")
    own.add_argument("--shard-gib", type=_size, default=1.0, metavar="N", help="the size of a file (default: 1)")
    own.add_argument("--base", metavar="MODEL", help="the base model of a LoRA checkpoint, if it has moved")


def _size(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text} must be a number above 0")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} must be a whole number from 0")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= _MOST:
        raise argparse.ArgumentTypeError(f"{text} must be a whole number from 1 to {_MOST}")
    return int(text)
