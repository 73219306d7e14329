"""What each command calls. Heavy imports wait until one needs them."""

import argparse
import os
import sys
from pathlib import Path

from rlcore.core.imports import heavy_imports


def run_train(options: argparse.Namespace) -> None:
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


def run_check(options: argparse.Namespace) -> None:
    from rlcore.config.load import load_recipe

    recipe = load_recipe(options.recipe, options.overrides)
    with heavy_imports():
        from rlcore.commands.check import check

    check(recipe, options.show, options.tried)


def run_eval(options: argparse.Namespace) -> None:
    with heavy_imports():
        from rlcore.commands.evaluate import Target, evaluate

    evaluate(Target.of(options.target, options.overrides), options.checkpoint, options.output)


def run_verify(options: argparse.Namespace) -> None:
    from rlcore.config.load import recipe_for_model

    recipe = recipe_for_model(options.model, options.overrides)
    with heavy_imports():
        from rlcore.commands.proofs.verify import verify

    verify(recipe)


def run_selftest(options: argparse.Namespace) -> None:
    with heavy_imports():
        from rlcore.commands.proofs.selftest import selftest

    selftest(options.overrides)


def run_plan(options: argparse.Namespace) -> None:
    from rlcore.config.load import recipe_to_plan

    recipe = recipe_to_plan(options.recipe, options.overrides)
    with heavy_imports():
        from rlcore.commands.plan import Hardware, plan

    plan(
        recipe,
        Hardware(options.devices, options.memory, options.per_node),
        options.prompt_tokens,
        options.reply_tokens,
        options.show,
    )


def run_rehearse(options: argparse.Namespace) -> None:
    from rlcore.config.load import load_recipe

    recipe = load_recipe(options.recipe, options.overrides)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before PyTorch looks
    os.environ.pop("RAY_ADDRESS", None)
    with heavy_imports():
        from rlcore.commands.proofs.rehearse import rehearse

    rehearse(recipe)


def run_convert(options: argparse.Namespace) -> None:
    from rlcore.config.load import model_to_convert

    model = model_to_convert(options.source, options.overrides)
    with heavy_imports():
        from rlcore.commands.convert import convert

    convert(options.direction, model, options.destination, options.dtype, options.shard_gib, options.base)


def run_doctor(options: argparse.Namespace) -> None:
    from rlcore.commands.doctor import doctor

    doctor(options.run_dir, as_json=options.json)


def run_sweep(options: argparse.Namespace) -> None:
    from rlcore.commands.sweep.run import sweep

    sweep(options.recipe, options.overrides, options.trials, options.seed, options.metric, options.goal)


def run_studio(options: argparse.Namespace) -> None:
    from rlcore.studio.server import serve_studio

    serve_studio(options.folder, options.port)
