"""Every check across recipe, model and data. All of it happens before any weights load."""

import copy
from dataclasses import dataclass

import torch

from rlcore.cluster.hardware import has_fast_bfloat16
from rlcore.cluster.launcher import Launcher
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.families import hf_folder
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import check_split, layout_for
from rlcore.families.pretrained import Pretrained
from rlcore.families.registry import read_architecture
from rlcore.rollout.builtin.kv_cache import Shape, token_bytes
from rlcore.tasks.chat import ChatFormat
from rlcore.tasks.reward_function import AnswerNeed
from rlcore.tasks.task_set import Task, TaskReader, resolve_path
from rlcore.tasks.user_code import resolve_reference
from rlcore.workers.setup import WorkerSetup


@dataclass(frozen=True)
class Job:
    setup: WorkerSetup  # its recipe is the resolved one
    steps: int
    chat: ChatFormat
    tasks: list[Task]
    eval_sets: dict[str, list[Task]]


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """A copy that means the same from any working folder."""
    recipe = copy.deepcopy(recipe)
    recipe.model.path = hf_folder.resolve_path(recipe.model.path)
    recipe.reward.name = resolve_reference(recipe.reward.name)
    for data in [recipe.data, *recipe.eval.sets.values()]:
        data.path = resolve_path(data.path)
    return recipe


def prepare(recipe: Recipe, launcher: Launcher, answer_need: AnswerNeed) -> Job:
    folder = hf_folder.fetch(recipe.model.path, weights=False)
    config = folder / "config.json"
    model = read_architecture(hf_folder.read_json(config), str(config), recipe.model.ignore_config_fields)
    parallel = recipe.parallel
    check_split(parallel, model)
    layout = layout_for(parallel, model, launcher.data_parallel_size(parallel.dp, parallel.tp * parallel.pp))

    chat = ChatFormat(folder)
    reader = TaskReader(chat, answer_need, model.vocab, model.context, recipe.rollout.max_new_tokens)
    tasks = reader.read(recipe.data, "data")
    eval_sets = {name: reader.read(data, f"eval.sets.{name}") for name, data in recipe.eval.sets.items()}

    recipe = copy.deepcopy(recipe)
    recipe.train.steps = steps = recipe.train.steps or -(-len(tasks) // recipe.train.prompts_per_step)
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "bfloat16" if has_fast_bfloat16() else "float32"
    dtype = getattr(torch, recipe.model.dtype)
    longest = max(len(task.prompt_ids) for task_set in [tasks, *eval_sets.values()] for task in task_set)
    _check_kv_cache(recipe, model, dtype, longest)

    folder = hf_folder.fetch(recipe.model.path, weights=True)
    files = hf_folder.locate_tensors(folder, model)
    source = Pretrained(folder, model, files, min(model.vocab, chat.vocab_size), chat.stop_ids)
    return Job(WorkerSetup(recipe, source, layout, dtype), steps, chat, tasks, eval_sets)


def _check_kv_cache(recipe: Recipe, model: Architecture, dtype: torch.dtype, longest_prompt: int) -> None:
    tokens = Shape(1, longest_prompt).tokens + Shape(1, recipe.rollout.max_new_tokens).tokens
    needed = tokens * token_bytes(model, dtype) / 2**30
    if needed > recipe.rollout.kv_cache_gib:
        raise UserError(
            f"rollout.kv_cache_gib={recipe.rollout.kv_cache_gib} cannot hold the longest prompt and one reply, "
            f"which take {needed:.3g} GiB; raise it"
        )
