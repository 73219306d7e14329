"""`rlcore train`: where the controller's side and the workers' side meet."""

from dataclasses import replace
from pathlib import Path

from rlcore.algorithms.registry import algorithm_for
from rlcore.api.launch import launcher_for
from rlcore.api.preflight import Tasks, place_model, read_tasks, with_absolute_paths, worker_setup
from rlcore.config.load import to_yaml
from rlcore.config.schema import RayConfig, Recipe
from rlcore.controller import run_folder
from rlcore.controller.balance import Balancer
from rlcore.controller.engine_pool import EnginePool
from rlcore.controller.evaluation import Evaluator
from rlcore.controller.guard import LogprobGuard, logprob_bound
from rlcore.controller.learner import Learner
from rlcore.controller.loop import run_loop
from rlcore.controller.rollouts import Rollouts
from rlcore.controller.source import RolloutSource
from rlcore.core.engine import Sampling
from rlcore.core.workers import WorkerGroup
from rlcore.monitor.console import say
from rlcore.tasks.chat import ChatFormat
from rlcore.tasks.scorer import Scorer
from rlcore.workers.setup import WorkerSetup


def train(recipe: Recipe, name: str) -> None:
    """`name` goes into the default `run.dir`."""
    path = Path(recipe.run.dir or run_folder.default_path(name)).expanduser().absolute()
    recipe = with_absolute_paths(recipe)
    with launcher_for(recipe) as launcher, Scorer(recipe.reward) as scorer:
        placed = place_model(recipe, launcher.devices, launcher.name)
        tasks, recipe = read_tasks(placed, scorer.answer_need), placed.recipe
        recipe.train.steps = steps = recipe.train.steps or -(-len(tasks.train) // recipe.train.prompts_per_step)
        setup = worker_setup(placed, tasks.longest_prompt)
        # A cluster's address belongs to one launch, like the folder.
        with run_folder.claim(path, to_yaml(replace(recipe, ray=RayConfig()))) as folder:
            say("\n".join([*placed.summary, *_sizes(recipe, steps, len(tasks.train)), f"folder  {path}"]))
            with folder.probe() as probe:
                setup = replace(setup, shared_files=setup.shared_files | {"run.dir": probe})
                workers = launcher.start(setup, setup.placement, recipe.parallel.threads)
            _run(setup, steps, tasks, placed.chat, workers, scorer, folder)
    say(f"The trained model is in {folder.final}")


def _run(
    setup: WorkerSetup,
    steps: int,
    tasks: Tasks,
    chat: ChatFormat,
    workers: WorkerGroup,
    scorer: Scorer,
    folder: run_folder.RunFolder,
) -> None:
    recipe, model, rollout = setup.recipe, setup.source, setup.recipe.rollout
    stop_ids = frozenset() if rollout.ignore_eos else model.stop_ids
    sampling = Sampling(rollout.max_new_tokens, rollout.temperature, stop_ids, tuple(rollout.stop))
    rollouts = Rollouts(EnginePool(workers, setup.placement), chat, scorer, recipe.train.seed)
    balancer = Balancer(model.architecture, setup.layout, recipe.train.max_tokens_per_microbatch)
    roles, guard = algorithm_for(recipe.algorithm).roles, LogprobGuard(logprob_bound(recipe))
    run_loop(
        recipe,
        steps,
        RolloutSource(rollouts, tasks.train, recipe.algorithm.group_size, sampling),
        Learner(workers, balancer, roles, recipe.train.minibatches, guard),
        Evaluator(rollouts, tasks.eval_sets, sampling, recipe.eval.every),
        folder,
    )


def _sizes(recipe: Recipe, steps: int, task_count: int) -> list[str]:
    prompts, size = recipe.train.prompts_per_step, recipe.algorithm.group_size
    return [
        f"batch   {prompts} prompts x {size} samples = {prompts * size} per step, "
        f"in {recipe.train.minibatches} mini-batch(es)",
        f"length  {steps} steps = {steps * prompts / task_count:.3g} epochs of {task_count} tasks",
    ]
