"""Deciding which nodes play a run's episodes, and starting the workers there."""

import math
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rlcore.cluster.launch import Launcher
from rlcore.config.schema.tasks import RewardConfig
from rlcore.config.sets import SetSpec
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import RankFailure, UserError
from rlcore.core.nodes import Host, Node
from rlcore.core.stop import StopRequest
from rlcore.core.user_code import modules_of
from rlcore.core.workers import TICK_SECONDS
from rlcore.monitor.console import say, warn
from rlcore.rollout.player import LocalPlayer
from rlcore.rollout.remote_player import EpisodeWorker
from rlcore.rollout.task_set import TaskSet
from rlcore.rollout.worker import Ready, WorkerPlan, serve
from rlcore.run.data import RunData
from rlcore.run.resolve import PlacedModels

_CORES_PER_WORKER, _MOST_BY_DEFAULT = 16, 4  # the other cores are for the ranks, and for the agents' own processes
_REMEDY = "or set workflow.processes=0 to play all episodes in the controller"


@contextmanager
def episode_workers(
    placed: PlacedModels, launcher: Launcher, data: RunData, code: CodeSnapshot, stop: StopRequest | None = None
) -> Iterator[list[EpisodeWorker]]:
    """Empty if the controller plays. Enter it before the models load, so that a node's problem shows at once.

    Sets of a single turn always stay in the controller, which submits their requests together.
    """
    recipe, sets = placed.recipe, [own for own in data.task_sets if own.spec.is_multi_turn]
    stated = recipe.workflow.processes
    if not sets or stated == 0 or (stated is None and _has_a_single_reward_process(recipe.reward, sets)):
        yield []
        return
    answers = _Waiting(stop or StopRequest(), recipe.run.deadline.start)
    launcher.launch(placed.placement, recipe.parallel.threads)
    with launcher.nodes() as nodes:
        if stated or _leaves_the_controller(nodes):
            nodes = _fit_to_play(nodes, sets, code, answers, is_stated=bool(stated))
        if not stated and not _leaves_the_controller(nodes):
            yield []
            return
        counts = [stated or min(max(node.cores // _CORES_PER_WORKER, 1), _MOST_BY_DEFAULT) for node in nodes]
        plan = _plan(placed, sets, code, sum(counts))
        plans = [replace(plan, player=replace(plan.player, on_its_machine=count)) for count in counts]
        calls = [node.call(Host.start, serve, *own) for node, *own in zip(nodes, plans, counts, strict=True)]
        by_node = [
            [_worker(node, reply) for reply in replies]
            for node, replies in zip(nodes, answers.of(nodes, calls), strict=True)
        ]
        say(f"episodes in {sum(counts)} worker(s) on {len(nodes)} node(s); see workflow.processes")
        # The nodes take turns, so that even a few groups spread over them.
        yield [worker for layer in zip_longest(*by_node) for worker in layer if worker]


def _has_a_single_reward_process(reward: RewardConfig, sets: Sequence[TaskSet]) -> bool:
    """That is how a recipe says that its reward keeps state, or loads a model."""
    return reward.concurrency == 1 and any(":" in part.name for own in sets for part in own.spec.reward)


def _leaves_the_controller(nodes: Sequence[Node]) -> bool:
    return not all(node.has_controller for node in nodes)


class _Waiting:
    def __init__(self, stop: StopRequest, seconds: float) -> None:
        self._stop, self._seconds = stop, seconds

    def of(self, nodes: Sequence[Node], calls: Sequence[Future[Any]]) -> list[Any]:
        """The result of each node's call."""
        waited = 0.0
        while pending := wait(calls, TICK_SECONDS).not_done:
            self._stop.check()
            if (waited := waited + TICK_SECONDS) >= self._seconds:
                late = ", ".join(node.name for node, call in zip(nodes, calls, strict=True) if call in pending)
                raise RankFailure(f"no episode worker started on {late} within run.deadline.start={self._seconds:g}")
        return [call.result() for call in calls]


def _fit_to_play(
    nodes: list[Node], sets: list[TaskSet], code: CodeSnapshot, answers: _Waiting, *, is_stated: bool
) -> list[Node]:
    """On a node that lacks a file or a key, episodes would fail and count as wrong. So by default it gets none.

    A user who asks for workers gets them, unless they cannot work there.
    """
    folder, workflows = str(Path.cwd()), [own.spec.workflow for own in sets]
    required = {str(sets[0].chat.folder), *(path for workflow in workflows for path in _paths_in(workflow.args))}
    sources = {module for own in sets for name in _functions_of(own.spec) for module in modules_of(name)}
    expected = {folder, *(file for source in sources for file in code.by_module.get(source, ()))}
    calls = [node.call(Host.lacks, sorted(required | expected), node.withheld) for node in nodes]
    lacking: dict[str, list[str]] = {}  # the nodes' names, by what they lack
    fit = []
    for node, missing in zip(nodes, answers.of(nodes, calls), strict=True):
        if is_stated and (needed := required.intersection(missing)):
            raise UserError(
                f"{node.name} cannot play episodes, because it lacks {_listed(sorted(needed))}; put that on a file "
                f"system that all nodes share, {_REMEDY}"
            )
        if missing:
            lacking.setdefault(_listed(missing), []).append(node.name)
        if is_stated or not missing:
            fit.append(node)
    outcome = "Episodes there must do without it" if is_stated else "So no episode runs there; see workflow.processes"
    for what, names in lacking.items():
        warn(f"the controller has {what}, which is missing on {_listed(names)}. {outcome}")
    return fit


def _functions_of(spec: SetSpec) -> list[str]:
    return [spec.workflow.name, *(part.name for part in spec.reward)]


def _paths_in(value: object) -> Iterator[str]:
    """The files and folders that a workflow's arguments name, also as words of a command."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(each)
    elif isinstance(value, str):
        try:
            words = shlex.split(value)
        except ValueError:
            words = []
        yield from (str(Path(word).absolute()) for word in [value, *words] if os.path.exists(word))  # noqa: PTH110


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _plan(placed: PlacedModels, sets: list[TaskSet], code: CodeSnapshot, workers: int) -> WorkerPlan:
    recipe, policy = placed.recipe, placed.models["policy"]
    return WorkerPlan(
        [(own.spec, own.sampling) for own in sets],
        policy.chat.read_again,
        policy.architecture.vocab,
        policy.architecture.context,
        replace(recipe.reward, concurrency=math.ceil(recipe.reward.concurrency / workers)),
        LocalPlayer(recipe.train.steps or 1, "reward" in placed.models),
        code,
        str(Path.cwd()),
        [str(Path(folder).absolute()) for folder in sys.path],
    )


def _worker(node: Node, reply: Ready | str | None) -> EpisodeWorker:
    if isinstance(reply, Ready):
        return EpisodeWorker(f"process {reply.process} on {node.name}", reply.address)
    if reply is None:
        raise RankFailure(f"an episode worker on {node.name} died as it started; its output above may say why")
    raise UserError(f"{node.name} cannot play episodes; give it what it lacks, {_REMEDY}.\n{reply}")
