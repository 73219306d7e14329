"""`rlcore rehearse`: two steps of a cluster's recipe on this machine's CPUs, with a tiny random model."""

import tempfile
from dataclasses import replace
from pathlib import Path

from rlcore.algorithms.checks import checked_algorithm
from rlcore.cluster.placement import Devices, place
from rlcore.commands.proofs.miniature import Miniature
from rlcore.commands.proofs.short_runs import train_in_parts
from rlcore.commands.reward_trial import RewardTrial
from rlcore.config.combinations import check_combinations
from rlcore.config.keys import walk
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.roles import Role
from rlcore.monitor.console import say
from rlcore.monitor.loggers import logger_makers
from rlcore.run.data import DataReader, reward_pool, warn_of_data
from rlcore.run.experience import open_store
from rlcore.run.model_files import ModelFiles, architectures_of, read_models
from rlcore.run.resolve import check_contexts, check_for_a_cluster, check_kv_cache, with_absolute_paths
from rlcore.run.summary import check_length

_TRIED_ANSWERS = 32


def rehearse(recipe: Recipe) -> None:
    recipe = with_absolute_paths(recipe)
    models = read_models(recipe, checked_algorithm(recipe).roles)
    _check_at_full_size(recipe, models)
    with tempfile.TemporaryDirectory(prefix="rlcore-rehearsal-") as folder:
        miniature = Miniature(recipe, models, Path(folder))
        small = miniature.recipe
        check_combinations(small)
        _try_rewards(recipe, small, models)
        say("\nA small copy of the run follows. Its model is random, so its scores mean nothing.")
        train_in_parts(small, [1, 2], "rehearsal")
    say("\n".join(["", "The rehearsal has passed. It covered:", *(f"  - {line}" for line in _covered(recipe, small))]))
    say("\n".join(["It did not cover:", *(f"  - {line}" for line in miniature.untried)]))


def _check_at_full_size(recipe: Recipe, models: dict[Role, ModelFiles]) -> None:
    """What the miniature would cut away. An unset `dp` depends on the cluster, and so do colocated replicas."""
    check_for_a_cluster(recipe, architectures_of(models))
    rollout = replace(recipe.rollout, replicas=recipe.rollout.replicas if recipe.parallel.dp else None)
    place(replace(recipe, rollout=rollout), architectures_of(models), Devices("cpu"))
    if recipe.train.steps:
        check_length(recipe, recipe.train.steps)
    open_store(recipe, models)
    logger_makers(recipe.log)


def _try_rewards(recipe: Recipe, small: Recipe, models: dict[Role, ModelFiles]) -> None:
    """Random replies never reach the code that a reward has for right ones. The lengths are still the real ones."""
    recipe = recipe.with_values({key: value for key, value, entry, _ in walk(small) if entry.name == "max_rows"})
    with reward_pool(recipe) as pool:
        data = DataReader(recipe, models["policy"], pool).read()
        check_kv_cache(recipe, models["policy"].architecture, data.longest_sequence)
        check_contexts(models, data.longest_trained)
        trials = [RewardTrial(own, recipe.reward.pass_score, strict=True) for own in data.task_sets]
        errors = [error for trial in trials for error in trial.run(_TRIED_ANSWERS)]
    warn_of_data(data)
    if errors:
        raise UserError("\n".join(errors))


def _covered(recipe: Recipe, small: Recipe) -> list[str]:
    lines = ["the recipe's keys, and whether its layout divides the real model"]
    if not recipe.reads_store:
        lines.append("the data's first rows, the tokenizer and the chat template")
    if recipe.generates:
        lines.append(
            "the reward, on reference answers and on random replies; " * recipe.scores_replies + "the workflow"
        )
        split = f"TP {small.rollout.tp}" + f" with EP {small.rollout.ep}" * (small.rollout.ep > 1)
        lines.append(f"the {small.rollout.engine} engine at {split}, {small.rollout.placement}; the weight sync")
    degrees = {name: getattr(small.parallel, name) for name in ("tp", "cp", "pp", "dp", "vpp", "ep", "expert_tp")}
    kinds = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    kinds += ["sequence parallelism"] * small.parallel.sequence_parallel + [
        "sharded parameters"
    ] * small.parallel.shard_parameters
    kinds += [f"{small.train.recomputation} recompute"] * bool(small.train.recompute)
    kinds += ["the optimizer in host memory"] * small.optim.offload + ["routing replay"] * small.rollout.replay_routing
    kinds += ["log-probs over the engine's top-k"] * bool(small.rollout.top_k)
    if recipe.trains:
        lines.append(f"two steps of {recipe.algorithm.name}, with {', '.join(kinds) or 'one rank'}")
    return [*lines, "a checkpoint, and a resume from it with new workers"]
