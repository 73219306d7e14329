"""Every check across recipe, model, devices and data. All of it happens before any weights load."""

import copy
from dataclasses import dataclass

import torch

from rlcore.cluster.hardware import has_fast_bfloat16
from rlcore.cluster.placement import Devices, place
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.families import hf_folder
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import check_split
from rlcore.families.pretrained import Pretrained
from rlcore.families.registry import read_architecture
from rlcore.monitor.console import warn
from rlcore.rollout.builtin.kv_cache import Shape, token_bytes
from rlcore.rollout.choice import choose_engine
from rlcore.tasks.chat import ChatFormat
from rlcore.tasks.reward_function import AnswerNeed
from rlcore.tasks.task_set import Task, TaskReader, resolve_path
from rlcore.tasks.user_code import resolve_reference
from rlcore.workers.setup import WorkerSetup

_KV_CACHE_GIB = 2.0  # except for vLLM on a GPU, which takes a share of the memory


@dataclass(frozen=True)
class PlacedModel:
    recipe: Recipe  # with the dtype, the engine and what depends on them filled in
    architecture: Architecture
    chat: ChatFormat
    placement: Placement
    summary: list[str]  # for the user


@dataclass(frozen=True)
class Tasks:
    train: list[Task]
    eval_sets: dict[str, list[Task]]

    @property
    def longest_prompt(self) -> int:
        return max(len(task.prompt_ids) for tasks in [self.train, *self.eval_sets.values()] for task in tasks)


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """A copy that means the same from any working folder."""
    recipe = copy.deepcopy(recipe)
    recipe.model.path = hf_folder.resolve_path(recipe.model.path)
    recipe.reward.name = resolve_reference(recipe.reward.name)
    for data in [recipe.data, *recipe.eval.sets.values()]:
        data.path = resolve_path(data.path)
    return recipe


def place_model(recipe: Recipe, devices: Devices, launcher_name: str) -> PlacedModel:
    folder = hf_folder.fetch(recipe.model.path, weights=False)
    config = folder / "config.json"
    model = read_architecture(hf_folder.read_json(config), str(config), recipe.model.ignore_config_fields)
    check_split(recipe.parallel, model)

    recipe = copy.deepcopy(recipe)
    rollout = recipe.rollout
    rollout.engine, engine = choose_engine(rollout, model, devices.kind)
    placement = place(recipe, model, devices)
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "bfloat16" if has_fast_bfloat16(devices.kind) else "float32"
    if rollout.engine == "builtin" or devices.kind == "cpu":
        rollout.kv_cache_gib = rollout.kv_cache_gib or _KV_CACHE_GIB
    if devices.kind == "cuda" and placement.size < devices.count:
        warn(f"only {placement.size} of {devices.count} GPUs are used; see parallel.dp and rollout.replicas")

    layout = placement.layout
    stages = f" (layers {'+'.join(map(str, layout.stage_layers))})" if layout.pp > 1 else ""
    summary = [
        f"model   {recipe.model.path}, in {recipe.model.dtype}",
        f"layout  TP {layout.tp} x PP {layout.pp}{stages} x DP {layout.dp} on {devices.kind}, by {launcher_name}",
        f"engine  {engine}; {placement.replicas} replica(s) at TP {placement.engine_tp}, {rollout.placement}",
    ]
    return PlacedModel(recipe, model, ChatFormat(folder), placement, summary)


def read_tasks(placed: PlacedModel, answer_need: AnswerNeed) -> Tasks:
    recipe, model = placed.recipe, placed.architecture
    reader = TaskReader(placed.chat, answer_need, model.vocab, model.context, recipe.rollout.max_new_tokens)
    train = reader.read(recipe.data, "data")
    return Tasks(train, {name: reader.read(data, f"eval.sets.{name}") for name, data in recipe.eval.sets.items()})


def worker_setup(placed: PlacedModel, longest_prompt: int) -> WorkerSetup:
    """The last step, because it downloads the weights."""
    recipe, model, chat = placed.recipe, placed.architecture, placed.chat
    _check_kv_cache(recipe, model, longest_prompt)
    folder = hf_folder.fetch(recipe.model.path, weights=True)
    files = hf_folder.locate_tensors(folder, model)
    source = Pretrained(folder, model, files, min(model.vocab, chat.vocab_size), chat.stop_ids)
    longest_sequence = longest_prompt + recipe.rollout.max_new_tokens
    return WorkerSetup(recipe, source, placed.placement, longest_sequence, {"model.path": folder / "config.json"})


def _check_kv_cache(recipe: Recipe, model: Architecture, longest_prompt: int) -> None:
    rollout = recipe.rollout
    tokens = Shape(1, longest_prompt).tokens + Shape(1, rollout.max_new_tokens).tokens
    needed = tokens * token_bytes(model, getattr(torch, recipe.model.dtype)) / min(rollout.tp, model.kv_heads) / 2**30
    if rollout.kv_cache_gib and needed > rollout.kv_cache_gib:
        raise UserError(
            f"rollout.kv_cache_gib={rollout.kv_cache_gib} cannot hold the longest prompt and one reply, "
            f"which take {needed:.3g} GiB; raise it"
        )
