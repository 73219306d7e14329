"""Recording what could move while a run lasts: the commit of each model and data set from the Hub, and the date.

Every check across recipe, models and devices. All of it happens before any weights load.

All that a run reads and checks before it fetches weights or writes to its folder.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import torch

from rlcore.algorithms.checks import checked_algorithm
from rlcore.algorithms.registry import Algorithm
from rlcore.buffer.replay import ReplayQueue
from rlcore.buffer.store import Store
from rlcore.cluster.kernels import choose_kernels
from rlcore.cluster.launch import launcher_for, unused_gpus
from rlcore.cluster.launcher import Launcher
from rlcore.cluster.placement import place
from rlcore.cluster.worker import WorkerSetup
from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import DataConfig
from rlcore.config.sets import evaluation_sets, training_sets
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import expanded
from rlcore.core.layout import Layout, Placement
from rlcore.core.machine import Machine
from rlcore.core.roles import Role
from rlcore.core.stop import StopRequest
from rlcore.core.urls import Url
from rlcore.core.user_code import resolve_reference
from rlcore.data.hub_sets import commit_of_data_set
from rlcore.data.sources import is_on_the_hub, resolve_path
from rlcore.engines.builtin.kv_cache import Shape
from rlcore.engines.choice import check_engine_settings, check_vllm_settings, choose_engine
from rlcore.families.architecture import Architecture
from rlcore.families.layouts import check_has_experts, check_split
from rlcore.formats import hf_folder
from rlcore.formats.checkpoint import by_step
from rlcore.formats.database import resolve_url
from rlcore.formats.hub import Repository, recorded_in
from rlcore.formats.tokenizer import read_chat_template
from rlcore.monitor.console import warn
from rlcore.monitor.loggers import Makers, logger_makers
from rlcore.run.data import DataReader, RunData, reward_pool, warm_up_block, warn_of_data
from rlcore.run.experience import check_store_suffices, open_store, replay_queue
from rlcore.run.identity import snapshot_code
from rlcore.run.model_files import ModelFiles, keep_starting_checkpoints, place_of, read_models
from rlcore.run.summary import settle_length


def with_commits(recipe: Recipe, roles: Sequence[Role], run: Path | None = None) -> Recipe:
    """A copy with `run.commits` filled in. Those of the run in the folder `run`, and of its starting point, stay."""
    commits = list(recipe.run.commits)
    for folder in filter(None, [run, recipe.checkpoint.start_from]):
        names = {entry.rpartition("=")[0] for entry in commits}
        commits += [entry for entry in recorded_in(Path(folder)).commits if entry.rpartition("=")[0] not in names]
    for key, repository in _repositories(recipe, roles):
        if not repository.commit_in(commits):
            with blamed_on(key):
                commit = commit_of_data_set(repository) if repository.is_data_set else _commit_of_model(repository)
            commits += [repository.entry(commit)] if commit else []
    return replace(recipe, run=replace(recipe.run, commits=commits))


def with_date(recipe: Recipe, run: Path | None = None) -> Recipe:
    """A copy with `run.date` filled in. That of the run in the folder `run`, or of its starting point, stays."""
    folders = [Path(folder) for folder in (run, recipe.checkpoint.start_from) if folder]
    dates = [recipe.run.date, *(recorded_in(folder).date for folder in folders)]
    return replace(recipe, run=replace(recipe.run, date=next(filter(None, dates), date.today().isoformat())))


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


_KV_CACHE_GIB = 2.0  # except for vLLM on a GPU, which takes a share of the memory


@dataclass(frozen=True)
class PlacedModels:
    recipe: Recipe  # with the dtype, the engine and what depends on them filled in
    models: dict[Role, ModelFiles]
    placement: Placement
    device_kind: str
    summary: list[str]  # for the user


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """A copy that means the same from any working folder."""
    recipe = copy.deepcopy(recipe)
    model = recipe.model
    model.path = hf_folder.resolve_path(model.path)
    model.chat_template = model.chat_template and read_chat_template(model.chat_template)
    model.families = {name: resolve_reference(reference) for name, reference in model.families.items()}
    for _, side, _ in recipe.side_models.values():
        side.path = side.path and hf_folder.resolve_path(side.path)
    sets = [*recipe.data.sets.values(), *recipe.eval.sets.values()]
    rules = [recipe.reward, *(own.reward for own in sets)]
    named = [
        *rules,
        *(part for rule in rules for part in rule.parts.values()),
        recipe.workflow,
        *(own.workflow for own in sets),
    ]
    references: list[tuple[object, str]] = [(recipe.algorithm, "advantage"), (recipe.algorithm, "loss")]
    references.append((recipe.buffer, "priority"))
    for block, name in (
        references + [(each, "name") for each in named] + [(each, "loader") for each in [recipe.data, *sets]]
    ):
        if reference := getattr(block, name):
            setattr(block, name, resolve_reference(reference))
    for data in [recipe.data, *sets]:
        data.path = data.path and resolve_path(data.path, has_loader=bool(data.loader))
    recipe.log.custom = list(map(resolve_reference, recipe.log.custom))
    recipe.sft.path = recipe.sft.path and resolve_path(recipe.sft.path)
    if store := recipe.buffer.store:
        recipe.buffer.store = resolve_url(store) if isinstance(store, Url) else str(expanded(store).absolute())
    if start := recipe.checkpoint.start_from:
        recipe.checkpoint.start_from = str(expanded(start).absolute())
    return recipe


def place_models(recipe: Recipe, roles: Sequence[Role], launcher: Launcher) -> PlacedModels:
    models, devices, machine = read_models(recipe, roles), launcher.devices, launcher.machine
    policy = models["policy"].architecture
    check_policy_layout(recipe, policy)

    recipe = copy.deepcopy(recipe)
    rollout = recipe.rollout
    _check_nodes_agree(recipe, machine)
    if recipe.generates:
        family = models["policy"].config["model_type"]
        rollout.engine, engine = choose_engine(rollout, policy, machine, family, family in recipe.model.families)
        if rollout.engine == "builtin" or devices.kind == "cpu":
            rollout.kv_cache_gib = rollout.kv_cache_gib or _KV_CACHE_GIB
    placement = place(recipe, {role: model.architecture for role, model in models.items()}, devices)
    if recipe.model.dtype == "auto":
        recipe.model.dtype = "bfloat16" if machine.has_fast_bfloat16 else "float32"
    recipe.model.kernels, kernels = choose_kernels(recipe.model, machine)
    if devices.kind == "cuda" and placement.size < devices.count:
        warn(f"only {placement.size} of {devices.count} GPUs are used; see parallel.dp and rollout.replicas")

    summary = [
        f"model   {recipe.model.path}, in {recipe.model.dtype}",
        f"layout  {_described(placement.layout)} on {devices.kind}, by {launcher.name}",
        f"kernels {kernels}",
    ]
    if lora := models["policy"].lora:
        size = sum(map(math.prod, lora.slice_map.hf_shapes.values()))
        summary.insert(1, f"LoRA    rank {lora.rank}, alpha {lora.alpha:g}: {size:,} trained parameters")
    for role, side in recipe.side_models.items():
        if site := placement.others.get(role):
            summary.append(f"{role:8}{models[role].path}; {_described(site.layout)}, {side.config.placement}")
    if recipe.generates:
        summary.append(f"engine  {engine}; {placement.replicas} replica(s) at TP {rollout.tp}, {rollout.placement}")
    return PlacedModels(recipe, models, placement, devices.kind, summary)


def _check_nodes_agree(recipe: Recipe, machine: Machine) -> None:
    """One odd node may cost some speed. It must not swap vLLM for the built-in engine, which costs most of it."""
    if recipe.generates and recipe.rollout.engine != "builtin" and (text := machine.differences.get("vllm")):
        raise UserError(
            f"the cluster's nodes differ: {text}; install the same vLLM on each, or set rollout.engine=builtin"
        )
    for key, value in {"dtype": recipe.model.dtype, "kernels": recipe.model.kernels}.items():
        if value == "auto" and (text := machine.differences.get(key)):
            warn(f"the cluster's nodes differ: {text}. So model.{key}=auto takes what all of them can run")


def check_critic_context(placed: PlacedModels, longest_sequence: int) -> None:
    if (critic := placed.models.get("critic")) and longest_sequence > (context := critic.architecture.context):
        raise UserError(
            f"critic.path={critic.path} has a context of {context} tokens, and the longest prompt with its reply can "
            f"have {longest_sequence}; lower rollout.max_new_tokens, or for several turns workflow.max_tokens"
        )


def worker_setup(placed: PlacedModels, longest_sequence: int) -> WorkerSetup:
    """The last step, because it downloads the weights."""
    recipe, models = placed.recipe, placed.models
    check_kv_cache(recipe, models["policy"].architecture, longest_sequence)
    sources = {role: model.with_weights() for role, model in models.items()}
    shared_files = {models[role].key: source.folder / "config.json" for role, source in sources.items()}
    if (loss_file := (recipe.algorithm.loss or "").rpartition(":")[0]).endswith(".py"):
        shared_files["algorithm.loss"] = Path(loss_file)
    return WorkerSetup(recipe, sources, placed.placement, longest_sequence, shared_files, recipe.trains)


def _described(layout: Layout) -> str:
    stages = f" (layers {'+'.join(map(str, layout.stage_layers))})" if layout.pp > 1 else ""
    interleaved = f" x VPP {layout.vpp}" * (layout.vpp > 1)
    experts = f", experts at EP {layout.ep} x TP {layout.expert_tp}" * (layout.ep * layout.expert_tp > 1)
    sequences = ", sequence parallel" * layout.sequence_parallel
    return f"TP {layout.tp} x PP {layout.pp}{interleaved}{stages} x DP {layout.dp}{experts}{sequences}"


def check_policy_layout(recipe: Recipe, policy: Architecture) -> None:
    check_split(recipe.parallel, policy)
    check_has_experts(recipe.parallel, policy)
    if (coefficient := recipe.train.load_balancing_coef) and not policy.expert_layers:
        raise UserError(f"train.load_balancing_coef={coefficient} has no effect: this model has no experts")


def check_for_a_cluster(recipe: Recipe, policy: Architecture) -> None:
    """It will have vLLM, whatever this machine has."""
    check_policy_layout(recipe, policy)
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


@dataclass(frozen=True)
class Prepared:
    launcher: Launcher
    placed: PlacedModels
    algorithm: Algorithm
    data: RunData
    store: Store | None
    replay: ReplayQueue | None  # empty; each attempt takes a copy
    loggers: Makers
    code: CodeSnapshot


@contextmanager
def prepared(
    recipe: Recipe, path: Path, stop: StopRequest, open_launcher: Launcher | None = None
) -> Iterator[Prepared]:
    """`path` is the run's folder."""
    recipe = with_date(with_absolute_paths(recipe), path)
    code = snapshot_code(recipe)
    launching = nullcontext(open_launcher) if open_launcher else launcher_for(recipe, stop)
    with launching as launcher, reward_pool(recipe, stop.check, code) as pool:
        if not open_launcher and (reason := unused_gpus(recipe, launcher)):
            warn(f"this run is on CPUs: {reason}")
        algorithm = checked_algorithm(recipe)
        placed = place_models(with_commits(recipe, algorithm.roles, path), algorithm.roles, launcher)
        recipe = placed.recipe
        keep_starting_checkpoints(placed.models)
        replay, loggers = replay_queue(recipe), logger_makers(recipe.log)
        store = open_store(recipe, placed.models, stop.check)
        data = DataReader(recipe, placed.models["policy"], pool).read()
        warn_of_data(data)
        settle_length(recipe, data, store)
        if store and recipe.run.mode == "train" and not by_step(path):
            check_store_suffices(recipe, store)
        check_critic_context(placed, data.longest_trained)
        yield Prepared(launcher, placed, algorithm, data, store, replay, loggers, code)
