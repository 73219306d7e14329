"""`rlcore train`: the one place where the controller's side and the workers' side meet."""

from collections.abc import Sequence
from pathlib import Path

from rlcore.algorithms.registry import algorithm_for
from rlcore.api.preflight import Job, prepare, with_absolute_paths
from rlcore.cluster.hardware import device_type
from rlcore.cluster.launcher import Launcher
from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.cluster.torchrun_launcher import hosts_controller, started_by_torchrun, torchrun_launcher
from rlcore.config.load import to_yaml
from rlcore.config.schema import Recipe
from rlcore.controller import run_folder
from rlcore.controller.balance import Balancer
from rlcore.controller.engine_pool import EnginePool
from rlcore.controller.evaluation import Evaluator
from rlcore.controller.learner import Learner
from rlcore.controller.loop import run_loop
from rlcore.controller.rollouts import Rollouts
from rlcore.controller.source import RolloutSource
from rlcore.core.engine import Sampling
from rlcore.core.errors import UserError
from rlcore.core.workers import WorkerGroup
from rlcore.monitor.console import say
from rlcore.tasks.scorer import Scorer


def train(recipe: Recipe, name: str) -> None:
    """Under torchrun, every rank calls this. `name` goes into the default `run.dir`."""
    if recipe.launcher == "ray" and started_by_torchrun():
        raise UserError("launcher=ray cannot run under torchrun; use `rlcore train`, or set launcher=auto")
    if not hosts_controller():
        with torchrun_launcher() as rank:
            rank.serve()
        return
    on_torchrun = recipe.launcher == "torchrun" or started_by_torchrun()
    path = Path(recipe.run.dir or run_folder.default_path(name)).expanduser().absolute()
    recipe = with_absolute_paths(recipe)
    with torchrun_launcher() if on_torchrun else ray_launcher() as launcher, Scorer(recipe.reward) as scorer:
        job = prepare(recipe, launcher, scorer.answer_need)
        with run_folder.claim(path, to_yaml(job.setup.recipe)) as folder:
            say("\n".join(_summary(job, launcher, path)))
            workers = launcher.start(job.setup, job.setup.layout.world_size, recipe.parallel.threads)
            _run(job, workers, scorer, folder)
    say(f"The trained model is in {folder.final}")


def _run(job: Job, workers: WorkerGroup, scorer: Scorer, folder: run_folder.RunFolder) -> None:
    recipe, model = job.setup.recipe, job.setup.source
    rollout = recipe.rollout
    stop_ids = frozenset() if rollout.ignore_eos else model.stop_ids
    sampling = Sampling(rollout.max_new_tokens, rollout.temperature, stop_ids, tuple(rollout.stop))
    rollouts = Rollouts(EnginePool(workers), job.chat, scorer, recipe.train.seed)
    balancer = Balancer(model.architecture, job.setup.layout, recipe.train.max_tokens_per_microbatch)
    run_loop(
        recipe,
        job.steps,
        RolloutSource(rollouts, job.tasks, recipe.algorithm.group_size, sampling),
        Learner(workers, balancer, algorithm_for(recipe.algorithm).roles, recipe.train.minibatches),
        Evaluator(rollouts, job.eval_sets, sampling, recipe.eval.every),
        folder,
    )


def _summary(job: Job, launcher: Launcher, path: Path) -> Sequence[str]:
    recipe, layout = job.setup.recipe, job.setup.layout
    prompts, size = recipe.train.prompts_per_step, recipe.algorithm.group_size
    stages = f" (layers {'+'.join(map(str, layout.stage_layers))})" if layout.pp > 1 else ""
    return [
        f"model   {recipe.model.path}, in {recipe.model.dtype}",
        f"layout  TP {layout.tp} x PP {layout.pp}{stages} x DP {layout.dp} on {device_type()}, "
        f"by {launcher.name}, with the built-in engine",
        f"batch   {prompts} prompts x {size} samples = {prompts * size} per step, "
        f"in {recipe.train.minibatches} mini-batch(es)",
        f"length  {job.steps} steps = {job.steps * prompts / len(job.tasks):.3g} epochs of {len(job.tasks)} tasks",
        f"folder  {path}",
    ]
