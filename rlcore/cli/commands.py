"""Each command's options, and what it calls. Heavy imports wait until a command needs them."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from rlcore.core.imports import heavy_imports
from rlcore.core.urls import without_passwords
from rlcore.core.version import __version__

_MOST = 2**20
_RECIPE = "a YAML file, or the name of a recipe that comes with rlcore, such as quickstart"
_NO_CONFIG_OPTION = (
    "the recipe needs no option; write it as in `rlcore train mine.yaml`. To port a command of verl's, leave out "
    "--config-path and --config-name, and rlcore names the counterpart of each key"
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # Overrides may stand on either side of a flag, and argparse takes only one run of them.
    options, rest = parser.parse_known_args(arguments)
    if "overrides" in options:
        if unknown := [word for word in rest if word.startswith("-")]:
            if unknown[0].startswith("--config"):
                parser.error(_NO_CONFIG_OPTION)
            parser.error(f"unknown option {without_passwords(unknown[0])}; settings are written key=value")
        options.overrides = options.overrides + rest
    elif rest:
        parser.error(f"{options.command} does not take {without_passwords(rest[0])}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlcore", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=f"rlcore {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, add_options, run, purpose in [
        ("train", _train_options, _run_train, "train a model, or resume a run"),
        ("check", _check_options, _run_check, "check a recipe's data, rewards and workflows without training"),
        ("eval", _eval_options, _run_eval, "evaluate a model, a run or its checkpoints on held-out sets"),
        ("doctor", _doctor_options, _run_doctor, "diagnose why a run fails or does not learn"),
        ("sweep", _sweep_options, _run_sweep, "train once for each of several settings, and rank the runs"),
        ("studio", _studio_options, _run_studio, "build recipes and watch runs in a browser"),
        ("plan", _plan_options, _run_plan, "list the fastest parallel layouts that fit your GPUs"),
        ("rehearse", _rehearse_options, _run_rehearse, "try a cluster's recipe on CPUs, with a tiny random model"),
        ("verify", _verify_options, _run_verify, "compare a model's log-probs in rlcore with transformers'"),
        ("selftest", _selftest_options, _run_selftest, "test this installation on the devices that it finds"),
        ("convert", _convert_options, _run_convert, "convert between Hugging Face and Megatron formats"),
    ]:
        own = subparsers.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        own.set_defaults(run=run, print_config=False)
        add_options(own)
    return parser


def _train_options(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "train.steps=10")
    own.add_argument(
        "--print-config", action="store_true", help="print the recipe with all defaults filled in, and exit"
    )


def _run_train(options: argparse.Namespace) -> None:
    from rlcore.config.load import load_recipe, to_yaml

    recipe = load_recipe(options.recipe, options.overrides)
    if options.print_config:
        from rlcore.algorithms.checks import checked_algorithm

        checked_algorithm(recipe)
        sys.stdout.buffer.write(to_yaml(recipe).encode())  # a recipe is UTF-8 in any locale
        return
    with heavy_imports():
        from rlcore.run.summary import outcome
        from rlcore.run.train import train

    folder = train(recipe, Path(options.recipe).stem)
    print(outcome(recipe, folder), flush=True)


def _check_options(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "data.path=mine.csv")
    own.add_argument(
        "--show", type=_count, default=1, metavar="N", help="how many prompts of each set to print (default: 1)"
    )
    tried = "how many of each set's reference answers to try the reward on (default: 200)"
    own.add_argument("--try", type=_count, default=200, dest="tried", metavar="N", help=tried)
    reply = "a right reply as your reward expects it, such as 'Result = ANSWER' (default: guess the form)"
    own.add_argument("--reply", type=_reply_form, metavar="TEXT", help=reply)
    played = "how many episodes of each multi-turn workflow to play; their tools really run (default: 1)"
    own.add_argument("--play", type=_count, default=1, metavar="N", help=played)
    weights = "which model plays the episodes: yours, or a tiny random one (default: yours up to 1B parameters)"
    own.add_argument("--weights", choices=["auto", "real", "random"], default="auto", help=weights)


def _run_check(options: argparse.Namespace) -> None:
    from rlcore.config.load import load_recipe

    recipe = load_recipe(options.recipe, options.overrides)
    with heavy_imports():
        from rlcore.commands.check import check

    check(recipe, options.show, options.tried, options.play, options.weights, options.reply)


def _eval_options(own: argparse.ArgumentParser) -> None:
    own.add_argument("target", metavar="RECIPE|RUN_DIR", help="a recipe, a run's folder, a checkpoint or a model")
    _takes_overrides(own, "eval.sets.test.path=test.jsonl")
    which = "which models to evaluate, separated by commas: step numbers, start, best, final, all, or paths"
    own.add_argument("--checkpoint", action="append", default=[], metavar="A,B", help=which)
    own.add_argument("--output", metavar="DIR", help="a new or empty folder for the results (default: under evals/)")


def _run_eval(options: argparse.Namespace) -> None:
    with heavy_imports():
        from rlcore.commands.evaluate import Target, evaluate

    evaluate(Target.of(options.target, options.overrides), options.checkpoint, options.output)


def _doctor_options(own: argparse.ArgumentParser) -> None:
    own.add_argument("run_dir", metavar="RUN_DIR", help="the folder of a run, which may still be training")
    own.add_argument("--json", action="store_true", help="print JSON, for scripts")


def _run_doctor(options: argparse.Namespace) -> None:
    from rlcore.commands.doctor import doctor

    doctor(options.run_dir, as_json=options.json)


def _sweep_options(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(
        own, "optim.lr=1e-6,1e-5 to try both, or the range optim.lr=1e-6..1e-4:log; run.dir is the sweep's folder"
    )
    own.add_argument("--trials", type=_positive, metavar="N", help="try N random settings (default: every combination)")
    own.add_argument("--seed", type=_count, default=0, metavar="N", help="the seed of the random search (default: 0)")
    own.add_argument(
        "--metric", metavar="NAME", help="the metric to rank by (default: the first evaluation set's reward)"
    )
    own.add_argument(
        "--goal", choices=["max", "min"], help="which is better (default: min for a loss, a time or memory, else max)"
    )


def _run_sweep(options: argparse.Namespace) -> None:
    from rlcore.commands.sweep.run import sweep

    sweep(options.recipe, options.overrides, options.trials, options.seed, options.metric, options.goal)


def _studio_options(own: argparse.ArgumentParser) -> None:
    own.add_argument(
        "folder", metavar="FOLDER", nargs="?", default="runs", help="the folder that holds the runs (default: runs)"
    )
    own.add_argument(
        "--port", type=_positive, default=8501, metavar="N", help="the port to serve on, at 127.0.0.1 (default: 8501)"
    )


def _run_studio(options: argparse.Namespace) -> None:
    from rlcore.studio.server import serve_studio

    serve_studio(options.folder, options.port)


def _plan_options(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "model=qwen3_8b")
    own.add_argument("--devices", type=_positive, required=True, metavar="N", help="the total number of GPUs")
    own.add_argument("--memory", type=_size, required=True, metavar="GIB", help="the memory of each GPU, in GiB")
    own.add_argument("--per-node", type=_positive, default=8, metavar="N", help="GPUs per node (default: 8)")
    own.add_argument(
        "--gpu", default="H100", metavar="NAME", help="the kind of GPU, for the time estimates (default: H100)"
    )
    own.add_argument(
        "--host-memory",
        type=_size,
        metavar="GIB",
        help="the most host memory that a layout may use on a node (default: no limit)",
    )
    longest = "the tokens in the longest prompt (default: data.max_prompt_tokens, or 512)"
    own.add_argument("--prompt-tokens", type=_positive, metavar="N", help=longest)
    own.add_argument(
        "--reply-tokens",
        type=_positive,
        metavar="N",
        help="the tokens in the longest reply (default: the recipe's limit)",
    )
    mean = "the tokens in an average reply, for the time estimates (default: 40%% of the longest)"
    own.add_argument("--mean-reply-tokens", type=_positive, metavar="N", help=mean)
    own.add_argument("--show", type=_positive, default=12, metavar="N", help="how many layouts to list (default: 12)")


def _run_plan(options: argparse.Namespace) -> None:
    from rlcore.config.load import recipe_to_plan

    recipe = recipe_to_plan(options.recipe, options.overrides)
    with heavy_imports():
        from rlcore.commands.plan import Planner
        from rlcore.commands.plan_report import print_plan
        from rlcore.planning.hardware import Hardware, gpu_named

    hardware = Hardware(options.devices, options.memory, options.per_node, gpu_named(options.gpu), options.host_memory)
    planner = Planner.of(recipe, options.prompt_tokens, options.reply_tokens, options.mean_reply_tokens)
    print_plan(planner, hardware, options.show)


def _rehearse_options(own: argparse.ArgumentParser) -> None:
    _takes_a_recipe(own, "parallel.tp=4")


def _run_rehearse(options: argparse.Namespace) -> None:
    from rlcore.config.load import load_recipe

    recipe = load_recipe(options.recipe, options.overrides)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before PyTorch looks
    os.environ.pop("RAY_ADDRESS", None)
    with heavy_imports():
        from rlcore.commands.proofs.rehearse import rehearse

    rehearse(recipe)


def _verify_options(own: argparse.ArgumentParser) -> None:
    own.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    _takes_overrides(own, "parallel.tp=2")


def _run_verify(options: argparse.Namespace) -> None:
    from rlcore.config.load import recipe_for_model

    recipe = recipe_for_model(options.model, options.overrides)
    with heavy_imports():
        from rlcore.commands.proofs.verify import verify

    verify(recipe)


def _selftest_options(own: argparse.ArgumentParser) -> None:
    _takes_overrides(own, "ray.address=auto")


def _run_selftest(options: argparse.Namespace) -> None:
    with heavy_imports():
        from rlcore.commands.proofs.selftest import selftest

    selftest(options.overrides)


def _convert_options(own: argparse.ArgumentParser) -> None:
    own.add_argument("direction", choices=["hf-to-megatron", "megatron-to-hf"], help="which way to convert")
    own.add_argument(
        "source", metavar="SRC", help="a model, a checkpoint, or a run's folder (for its newest checkpoint)"
    )
    own.add_argument("destination", metavar="DST", help="a new or empty folder for the result")
    _takes_overrides(own, "model.families.NAME=file.py:function")
    own.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the type of the written weights (default: the source's)",
    )
    own.add_argument(
        "--shard-gib", type=_size, default=1.0, metavar="N", help="the size of each weights file, in GiB (default: 1)"
    )
    own.add_argument("--base", metavar="MODEL", help="the base model of a LoRA checkpoint, if it has moved")


def _run_convert(options: argparse.Namespace) -> None:
    from rlcore.config.load import model_to_convert

    model = model_to_convert(options.source, options.overrides)
    with heavy_imports():
        from rlcore.commands.convert import convert

    convert(options.direction, model, options.destination, options.dtype, options.shard_gib, options.base)


def _takes_overrides(own: argparse.ArgumentParser, example: str) -> None:
    own.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help=f"recipe keys to set, such as {example}"
    )


def _takes_a_recipe(own: argparse.ArgumentParser, example: str) -> None:
    own.add_argument("recipe", metavar="RECIPE", help=_RECIPE)
    _takes_overrides(own, example)


def _reply_form(text: str) -> str:
    before, mark, after = text.rpartition("ANSWER")
    if not mark:
        raise argparse.ArgumentTypeError(f"{text!r} must contain the word ANSWER, where the row's answer goes")
    return f"{before}%s{after}"


def _size(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text} must be a number above 0")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} must be a whole number of at least 0")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= _MOST:
        raise argparse.ArgumentTypeError(f"{text} must be a whole number from 1 to {_MOST}")
    return int(text)
