"""Resolving a recipe, once, into a frozen description of its run.

`resolve_run` fills in all that the recipe leaves open, and makes every check across the recipe, the models, the data
and the devices. It fetches no weights and writes nothing to the run's folder. Other commands use some of its steps.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from rlcore.algorithms.checks import checked_algorithm
from rlcore.algorithms.registry import Algorithm
from rlcore.buffer.replay import ReplayQueue
from rlcore.buffer.store import Store
from rlcore.checkpoints.verifying import hasher_on
from rlcore.cluster.hardware import FUSED, choose_kernels
from rlcore.cluster.launch import Launcher, launcher_for, unused_gpus
from rlcore.cluster.placement import colocated, place
from rlcore.cluster.worker import WorkerSetup
from rlcore.config.keys import value_of, walk
from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import DataConfig
from rlcore.config.sets import COMMAND, evaluation_sets, generated_sets, training_sets
from rlcore.config.setting import Names
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import expanded
from rlcore.core.function_objects import Pickled
from rlcore.core.layout import Layout, Placement
from rlcore.core.machine import Machine
from rlcore.core.roles import Role, kind_of, spec_of
from rlcore.core.stop import StopRequest
from rlcore.core.urls import Url
from rlcore.core.user_code import resolve_reference
from rlcore.data.arrow import commit_of_data_set
from rlcore.data.sources import is_on_the_hub, resolve_path
from rlcore.engines.builtin.kv_cache import Shape
from rlcore.engines.choice import KV_CACHE_GIB, check_engine_settings, check_vllm_settings, choose_engine
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import check_has_experts, check_split
from rlcore.formats import hf_folder
from rlcore.formats.checkpoint import by_step
from rlcore.formats.database import resolve_url
from rlcore.formats.hub import Repository, recorded_in
from rlcore.formats.tokenizer import read_chat_template
from rlcore.monitor.console import advise, warn
from rlcore.monitor.loggers import Makers, logger_makers
from rlcore.planning.microbatch_size import Capacity
from rlcore.run import sizing
from rlcore.run.data import DataReader, RunData, reward_pool, warm_up_block, warn_of_data
from rlcore.run.experience import check_store_has_rows, check_store_suffices, open_store, replay_queue
from rlcore.run.identity import snapshot_code
from rlcore.run.model_files import (
    ModelFiles,
    architectures_of,
    keep_starting_checkpoints,
    place_of,
    read_models,
    verify_starting_checkpoints,
)
from rlcore.run.summary import with_length


@dataclass(frozen=True)
class PlacedModels:
    recipe: Recipe  # with the dtype, the engine, the size of a micro-batch and what depends on them filled in
    models: dict[Role, ModelFiles]
    placement: Placement
    device_kind: str
    capacity: Capacity
    summary: list[str]  # for the user


@dataclass(frozen=True)
class ResolvedRun:
    launcher: Launcher
    placed: PlacedModels
    algorithm: Algorithm
    data: RunData
    store: Store | None
    replay: ReplayQueue | None  # empty; each session takes a copy
    loggers: Makers
    code: CodeSnapshot

    @property
    def recipe(self) -> Recipe:
        """With absolute paths, the commits, the date, every `auto`, the micro-batches' size and `train.steps`."""
        return self.placed.recipe


@contextmanager
def resolve_run(
    recipe: Recipe, path: Path, stop: StopRequest, open_launcher: Launcher | None = None
) -> Iterator[ResolvedRun]:
    """`path` is the run's folder. The launcher and the reward's processes stay open inside the block."""
    recipe = with_date(with_absolute_paths(recipe), path)
    code = snapshot_code(recipe)
    launching = nullcontext(open_launcher) if open_launcher else launcher_for(recipe, stop)
    with launching as launcher, reward_pool(recipe, stop, code) as pool:
        if not open_launcher and (reason := unused_gpus(recipe, launcher)):
            advise(f"this run is on CPUs: {reason}")
        algorithm = checked_algorithm(recipe)
        recipe = with_commits(recipe, algorithm.roles, path)
        placed = place_models(recipe, algorithm.roles, launcher, recorded_size=sizing.recorded_size(recipe, path))
        recipe = placed.recipe
        keep_starting_checkpoints(placed.models)
        replay, loggers = replay_queue(recipe), logger_makers(recipe.log)
        store = open_store(recipe, placed.models, stop)
        data = DataReader(recipe, placed.models["policy"], pool).read()
        warn_of_data(data)
        recipe = with_length(recipe, data, store)
        if store and recipe.reads_store and not by_step(path):
            check_store_suffices(recipe, store)
            check_store_has_rows(recipe, algorithm, store)
        check_contexts(placed.models, data.longest_trained)
        if recipe.trains:
            sizing.warn_of_long_samples(placed.capacity, data.longest_unsplit(recipe))
            sizing.warn_of_host_memory(placed.capacity, launcher)
        yield ResolvedRun(launcher, replace(placed, recipe=recipe), algorithm, data, store, replay, loggers, code)


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """A copy that means the same from any working folder."""
    absolute: dict[str, Any] = {}
    for key, value, entry, block in walk(recipe):
        if not (value and (names := entry.declared.names)):
            continue
        if isinstance(value, dict):
            absolute[key] = {name: _absolute(names, item, block) for name, item in value.items()}
        elif isinstance(value, list):
            absolute[key] = [_absolute(names, item, block) for item in value]
        else:
            absolute[key] = _absolute(names, value, block)
    for spec in generated_sets(recipe):
        if spec.workflow.name == COMMAND:  # its program runs in the working folder, unless the recipe names another
            key = f"{spec.key}.workflow" if "cwd" in spec.data.workflow.args else spec.workflow_key
            args = value_of(recipe, f"{key}.args")
            absolute[f"{key}.args"] = args | {"cwd": _absolute("folder", str(args.get("cwd", ".")), None)}
    return recipe.with_values(absolute)


def _absolute(names: Names, text: str, block: Any) -> str:
    match names:
        case "model":
            return hf_folder.resolve_path(text)
        case "rows":
            return resolve_path(text, has_loader=bool(getattr(block, "loader", None)))
        case "code":
            return resolve_reference(text)
        case "template":
            return read_chat_template(text)
        case "store" | "folder":
            return resolve_url(text) if isinstance(text, Url) else str(expanded(text).absolute())


def with_commits(recipe: Recipe, roles: Sequence[Role], run: Path | None = None) -> Recipe:
    """A copy whose `run.commits` pins each name on the Hub, to the commit that the folder `run` has recorded if any."""
    commits = list(recipe.run.commits)
    for folder in filter(None, [run, recipe.checkpoint.start_from]):
        names = {entry.rpartition("=")[0] for entry in commits}
        commits += [entry for entry in recorded_in(Path(folder)).commits if entry.rpartition("=")[0] not in names]
    for key, repository in _repositories(recipe, roles):
        if not repository.commit_in(commits):
            with blamed_on(key):
                commit = commit_of_data_set(repository) if repository.is_data_set else _commit_of_model(repository)
            if commit:
                commits.append(repository.entry(commit))
    return recipe.with_values({"run.commits": commits})


def with_date(recipe: Recipe, run: Path | None = None) -> Recipe:
    """A copy with `run.date`: the one that the folder `run` or `checkpoint.start_from` has recorded, or else today."""
    folders = [Path(folder) for folder in (run, recipe.checkpoint.start_from) if folder]
    dates = [recipe.run.date, *(recorded_in(folder).date for folder in folders)]
    return recipe.with_values({"run.date": next(filter(None, dates), date.today().isoformat())})


def _commit_of_model(repository: Repository) -> str:
    return hf_folder.fetch_config(repository.name, repository.revision).name  # the cache names a folder by its commit


def _repositories(recipe: Recipe, roles: Sequence[Role]) -> Iterator[tuple[str, Repository]]:
    for key, repository in (place_of(recipe, role) for role in roles):
        if hf_folder.is_hub_name(repository.name):
            yield key, repository
    blocks: dict[str, DataConfig] = {spec.key: spec.data for spec in [*training_sets(recipe), *evaluation_sets(recipe)]}
    if recipe.sft.steps:
        blocks["sft"] = warm_up_block(recipe)
    for key, block in blocks.items():
        if is_on_the_hub(block):
            yield f"{key}.path", Repository(str(block.path), block.revision, is_data_set=True)


def place_models(
    recipe: Recipe, roles: Sequence[Role], launcher: Launcher, *, trains: bool = True, recorded_size: int | None = None
) -> PlacedModels:
    """Reads the models' configs, chooses the engine, the dtype and the kernels, and gives each model its ranks.

    It also sizes the micro-batches. `recorded_size` is their size in the checkpoint that the run goes on from.
    """
    models, devices, machine = read_models(recipe, roles), launcher.devices, launcher.machine
    policy = models["policy"].architecture
    check_policy_layout(recipe, architectures_of(models), trains=trains)
    _check_nodes_agree(recipe, machine)
    if recipe.generates:
        family = models["policy"].config["model_type"]
        engine, engine_text = choose_engine(recipe.rollout, policy, machine, family, family in recipe.model.families)
        recipe = recipe.with_values({"rollout.engine": engine})
        if not recipe.rollout.kv_cache_gib and (engine == "builtin" or devices.kind == "cpu"):
            recipe = recipe.with_values({"rollout.kv_cache_gib": KV_CACHE_GIB})
    placement = place(recipe, architectures_of(models), devices)
    if recipe.model.dtype == "auto":
        recipe = recipe.with_values({"model.dtype": "bfloat16" if machine.has_fast_bfloat16 else "float32"})
    kernels, kernels_text = choose_kernels(recipe.model, machine)
    unfused = machine.kernel_obstacles.get(FUSED) if recipe.model.fuse else "model.fuse=false"
    kernels_text += f"; not rlcore's fused ones, because {unfused}" if unfused else "; also rlcore's fused ones"
    recipe = recipe.with_values({"model.kernels": kernels, "model.fuse": not unfused})
    capacity = sizing.capacity_of(recipe, models, placement, launcher, trains=trains and recipe.trains)
    tokens, origin = sizing.choose_size(capacity, recorded_size)
    recipe = recipe.with_values({sizing.KEY: tokens})
    if devices.kind == "cuda" and placement.size < devices.count:
        advise(
            f"only {placement.size} of {devices.count} GPUs are used; to use more, change parallel.dp or "
            "rollout.replicas"
        )
    verify_starting_checkpoints(models.values(), hasher_on(launcher, placement, recipe.parallel.threads))

    in_host_memory = "; the optimizer's state is in host memory" * recipe.optim.offload
    summary = [
        f"model   {recipe.model.path}, in {recipe.model.dtype}",
        f"runs as {models['policy'].architecture.description}",
        f"layout  {_described(placement.layout)} on {devices.kind}, by {launcher.name}{in_host_memory}",
        f"kernels {kernels_text}",
        f"tokens  up to {tokens:,} in a micro-batch, {origin}",
    ]
    if lora := models["policy"].lora:
        size = sum(map(math.prod, lora.slice_map.hf_shapes.values()))
        summary.insert(1, f"LoRA    rank {lora.rank}, alpha {lora.alpha:g}: {size:,} trained parameters")
    for role, side in recipe.side_models.items():
        if site := placement.others.get(role):
            sets = f" for {', '.join(side.sets)}" * (0 < len(side.sets) < len(recipe.data.sets))
            where = f"{_described(site.layout)}, {side.config.placement}"
            summary.append(f"{kind_of(role):8}{models[role].path}{sets}; {where}")
            summary.append(f"runs as {models[role].architecture.description}")
    if recipe.generates:
        rollout = recipe.rollout
        split = f"TP {rollout.tp}" + f" with EP {rollout.ep}" * (rollout.ep > 1)
        summary.append(f"engine  {engine_text}; {placement.replicas} replica(s) at {split}, {rollout.placement}")
    return PlacedModels(recipe, models, placement, devices.kind, capacity, summary)


def _check_nodes_agree(recipe: Recipe, machine: Machine) -> None:
    """One odd node may cost some speed. It must not swap vLLM for the built-in engine, which costs most of it."""
    if recipe.generates and recipe.rollout.engine != "builtin" and (text := machine.differences.get("vllm")):
        raise UserError(
            f"the cluster's nodes differ: {text}; install the same vLLM on each, or set rollout.engine=builtin"
        )
    for key, value in {"dtype": recipe.model.dtype, "kernels": recipe.model.kernels}.items():
        if value == "auto" and (text := machine.differences.get(key)):
            warn(f"the cluster's nodes differ: {text}. So model.{key}=auto takes what all of them can run")


def check_contexts(models: dict[Role, ModelFiles], longest_sequence: int) -> None:
    """Of the other models that read the policy's sequences. The policy's own is checked as the rows are read."""
    for role, model in models.items():
        context = model.architecture.context
        if spec_of(role).block and spec_of(role).reads_batches and longest_sequence > context:
            raise UserError(
                f"{model.key}={model.path} has a context of {context} tokens, and the longest prompt with "
                f"its reply can have {longest_sequence}; lower rollout.max_new_tokens, or for several turns "
                "workflow.max_tokens"
            )


def worker_setup(placed: PlacedModels, longest_sequence: int) -> WorkerSetup:
    """The last step, because it downloads the weights."""
    recipe, models = placed.recipe, placed.models
    check_kv_cache(recipe, models["policy"].architecture, longest_sequence)
    sources = {role: model.with_weights() for role, model in models.items()}
    shared_files = {models[role].key: source.folder / "config.json" for role, source in sources.items()}
    if (loss_file := (recipe.algorithm.loss or "").rpartition(":")[0]).endswith(".py"):
        shared_files["algorithm.loss"] = Path(loss_file)
    # A function that was passed as an object may hold much data, and the ranks call only the loss.
    objects = {key: value for key, value, _, _ in walk(recipe) if isinstance(value, Pickled)}
    recipe = recipe.with_values({key: str(value) for key, value in objects.items() if key != "algorithm.loss"})
    return WorkerSetup(recipe, sources, placed.placement, longest_sequence, shared_files, recipe.trains)


def _described(layout: Layout) -> str:
    text = f"TP {layout.tp}" + f" x CP {layout.cp}" * (layout.cp > 1) + f" x PP {layout.pp}"
    if layout.vpp > 1:
        text += f" x VPP {layout.vpp}"
    if layout.pp > 1:
        text += f" (layers {'+'.join(map(str, layout.stage_layers))})"
    text += f" x DP {layout.dp}"
    if layout.ep * layout.expert_tp > 1:
        text += f", experts at EP {layout.ep} x TP {layout.expert_tp}"
    if layout.sequence_parallel:
        text += ", sequence parallel"
    if layout.shard_parameters:
        text += ", sharded parameters"
    return text


def check_policy_layout(recipe: Recipe, models: Mapping[Role, Architecture], *, trains: bool = True) -> None:
    policy = models["policy"]
    check_split(recipe.parallel, policy)
    # The keys for experts may be for a teacher's, which a job that does not train never reads.
    if trains and recipe.trains and not any(model.expert_layers for model in colocated(recipe, models)):
        check_has_experts(recipe.parallel, policy)
    about_routers = {
        f"train.load_balancing_coef={recipe.train.load_balancing_coef}": recipe.train.load_balancing_coef,
        "rollout.replay_routing=true": recipe.rollout.replay_routing,
    }
    for setting in filter(about_routers.get, about_routers):
        if policy.implementation == "transformers":
            raise UserError(f"{setting} needs a family; this model runs as transformers' module")
        if not policy.expert_layers:
            raise UserError(f"{setting} has no effect: this model has no experts")


def check_for_a_cluster(recipe: Recipe, models: Mapping[Role, Architecture]) -> None:
    """For a recipe that will run elsewhere: it assumes that vLLM is there, whatever this machine has."""
    check_policy_layout(recipe, models)
    policy = models["policy"]
    if recipe.generates and recipe.rollout.engine == "builtin":
        check_engine_settings(recipe.rollout, policy)
    elif recipe.generates:
        check_vllm_settings(recipe.rollout, policy)


def check_kv_cache(recipe: Recipe, model: Architecture, longest_sequence: int) -> None:
    rollout, dtype = recipe.rollout, recipe.model.dtype.replace("auto", "bfloat16")
    reply = min(rollout.max_new_tokens, longest_sequence)
    tokens = Shape(1, longest_sequence - reply).tokens + Shape(1, reply).tokens
    needed = tokens * model.kv_bytes(getattr(torch, dtype).itemsize, rollout.tp) / 2**30
    if rollout.kv_cache_gib and needed > rollout.kv_cache_gib:
        raise UserError(
            f"rollout.kv_cache_gib={rollout.kv_cache_gib} cannot hold the longest prompt and one reply, "
            f"which take {needed:.3g} GiB; raise it"
        )
