"""The chain of sources from which a step takes its groups.

The first is a data set with replies, a rollout (`rlcore.rollout`), or a store. One that writes to a store may wrap a
rollout, and the replay queue may wrap any but the data set.
"""

import time
from dataclasses import dataclass, field, replace

from rlcore.algorithms.formula import Formula
from rlcore.algorithms.sample_inputs import require_rows
from rlcore.buffer.replay import ReplayEntry, ReplayQueue
from rlcore.buffer.store import Store
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import SourceFailed
from rlcore.core.stop import StopRequest
from rlcore.core.trajectory import Group
from rlcore.data.order import Mix, Order, PassRates
from rlcore.data.row_set import RowSet
from rlcore.monitor.console import say, warn
from rlcore.monitor.metrics import Stopwatch, drop_metrics, reward_metric, rollout_metrics
from rlcore.rollout.admission import GroupQueue
from rlcore.rollout.asynchronous import AsynchronousSource
from rlcore.rollout.dynamic_sampling import DynamicSampling
from rlcore.rollout.source import BatchRequest, Prompts, Source, State, StepGroups, SynchronousSource
from rlcore.run.folder import RunFolder
from rlcore.run.resolve import ResolvedRun
from rlcore.run.runtime import Runtime

_POLL_SECONDS = 0.5


def main_source(run: ResolvedRun, runtime: Runtime, folder: RunFolder, stop: StopRequest) -> Source:
    recipe, store, seed = run.recipe, run.store, run.recipe.train.seed
    if recipe.is_supervised:
        return DataSource(_mix(run, seed), run.data.examples)
    source: Source
    if not store:
        source = _rollout_source(run, runtime, seed)
    elif recipe.reads_store:
        source = StoreReader(store, recipe.buffer, stop)
    else:
        free_seed = store.claim_seed(seed, folder.identity())
        if free_seed != seed and not recipe.trains:
            say(f"seed    {free_seed}, since another run has written to this store with train.seed={seed}")
            seed = free_seed
        source = StoreWriter(store, _rollout_source(run, runtime, seed), folder.identity())
    if run.replay:
        return ReplaySource(source, run.replay.empty_copy(), recipe.new_per_step, run.algorithm.reader_of_rows)
    return source


def warm_up_source(run: ResolvedRun) -> Source:
    examples = run.data.warm_up
    assert examples
    return DataSource(Mix({"sft": Order(len(examples), run.recipe.train.seed)}, {"sft": 1}), {"sft": examples})


def _rollout_source(run: ResolvedRun, runtime: Runtime, seed: int) -> Source:
    recipe, rollouts = run.recipe, runtime.rollouts
    assert rollouts
    keeps_rows, group_filter = any("row" in each.inputs for each in run.algorithm.formulas), run.algorithm.group_filter
    prompts = Prompts(_mix(run, seed), run.data.tasks, recipe.reward.pass_score, seed, keeps_rows)
    watch = rollouts.new_watch(recipe.train.prompts_per_step * recipe.algorithm.group_size)
    dynamic = DynamicSampling(recipe.algorithm.dynamic_sampling, group_filter) if group_filter else None
    if not rollouts.orchestrator.runs_ahead:
        return SynchronousSource(prompts, rollouts, watch, dynamic)
    queue = GroupQueue(recipe.rollout.max_staleness, recipe.new_per_step, recipe.buffer.capacity)
    return AsynchronousSource(prompts, rollouts, watch, queue, dynamic)


def _mix(run: ResolvedRun, seed: int) -> Mix:
    recipe, orders = run.recipe, {}
    curriculum = recipe.data.curriculum
    for number, (name, rows) in enumerate(run.data.training.items()):
        rates = PassRates(len(rows), curriculum.window, curriculum.revisit) if curriculum.name == "pass_rate" else None
        orders[name] = Order(len(rows), seed, recipe.data.shuffle, rows.difficulties, rates, number)
    return Mix(orders, run.data.weights(recipe))


@dataclass
class DataSource:
    """The next rows of a data set, with their own replies."""

    mix: Mix
    sets: dict[str, RowSet[Group]]

    def take(self, request: BatchRequest, clock: Stopwatch) -> StepGroups:
        drawn = self.mix.draw(request.groups)
        groups = [replace(self.sets[name].items[row], draw=number, task_set=name) for number, name, row in drawn]
        return StepGroups(groups, groups, {})

    def state(self) -> State:
        return self.mix.state()

    def restore(self, state: State) -> None:
        self.mix.restore({"drawn": 0} | state)


class StoreExhausted(SourceFailed):
    pass


@dataclass
class _StorePosition:
    """Writer and reader keep it alike, so a trainer that starts from a writer's checkpoint gets the next groups."""

    store: Store
    _position: int = field(default=0, init=False)

    def state(self) -> State:
        return {"store": {"id": self.store.id, "position": self._position}}

    def restore(self, state: State) -> None:
        saved = state.get("store")
        self._position = saved["position"] if saved and saved["id"] == self.store.id else 0


@dataclass
class StoreWriter(_StorePosition):
    """Groups are stored before they are trained on, so those of a step that crashes are there."""

    source: Source
    run: str

    def take(self, request: BatchRequest, clock: Stopwatch) -> StepGroups:
        taken = self.source.take(request, clock)
        with clock("store"):
            if taken.groups:
                self._position = self.store.append(taken.groups, self.run, request.version + 1)
        return replace(taken, metrics=taken.metrics | {"buffer/position": self._position})

    def state(self) -> State:
        return self.source.state() | super().state()

    def restore(self, state: State) -> None:
        self.source.restore(state)
        super().restore(state)


@dataclass
class StoreReader(_StorePosition):
    """Each of the store's groups once, in the order of their arrival."""

    config: BufferConfig
    stop: StopRequest

    def take(self, request: BatchRequest, clock: Stopwatch) -> StepGroups:
        start = self._position
        with clock("store"):
            depth = self.store.count() - start
            groups = self._read(request)
        expired, name = self._position - start - len(groups), f"buffer.store={self.store.name}"
        if not groups:
            cause = f"all {start} are used. Explore more, raise buffer.wait_seconds"
            if expired:
                cause = f"its last {expired} are older than buffer.max_age={self.config.max_age}. Raise that limit"
            raise StoreExhausted(
                f"{name} has no group left for step {request.version + 1}: {cause}, "
                "or lower train.steps to finish the run"
            )
        if len(groups) < request.groups:
            warn(f"{name} has only {len(groups)} of {request.groups} groups left for step {request.version + 1}")
        metrics = {"buffer/depth": depth, "buffer/position": self._position} | drop_metrics({"expired": expired})
        return StepGroups(groups, groups, rollout_metrics(groups, groups) | metrics)

    def _read(self, request: BatchRequest) -> list[Group]:
        limit, patience, has_said = self.config.max_age, self.config.wait_seconds, False
        groups, end = list[Group](), time.monotonic() + patience
        while len(groups) < request.groups:
            self.stop.check()
            if new := self.store.read(self._position, request.groups - len(groups)):
                self._position, end = self._position + len(new), time.monotonic() + patience
                groups += [group for group in new if limit is None or request.version - group.version <= limit]
            elif time.monotonic() >= end:
                break
            else:
                if not has_said and time.monotonic() > end - patience + 10:
                    say(f"waiting for explorers, up to buffer.wait_seconds={patience:g}")
                    has_said = True
                self.stop.sleep(_POLL_SECONDS)
        return groups


@dataclass(frozen=True)
class ReplaySource:
    """A priority queue between another source and the update."""

    source: Source
    queue: ReplayQueue
    new_per_step: int
    reader_of_rows: Formula | None = None

    def take(self, request: BatchRequest, clock: Stopwatch) -> StepGroups:
        queue, available = self.queue, self.queue.available(request.version)
        try:
            new = self.source.take(request._replace(groups=max(self.new_per_step, request.groups - available)), clock)
        except StoreExhausted:
            if not available:
                raise
            new = StepGroups([], [], {})
        depth = len(queue.held) + new.metrics.get("buffer/depth", 0)
        queue.add(new.groups)
        queue.dropped.update(expired=0, evicted=0)
        batch = queue.take(request.groups, request.version)
        groups, is_new = [each.group for each in batch], set(map(id, new.groups))
        metrics = new.metrics | drop_metrics(queue.dropped, new.metrics) | {"buffer/depth": depth}
        metrics["buffer/replayed"] = sum(each.uses > 0 for each in batch)
        if "rollout/groups" in metrics:
            metrics["rollout/groups"] = len(groups)
        metrics |= reward_metric(groups, "actor/task_reward")
        queue.dropped.clear()
        earlier = [group for group in groups if id(group) not in is_new]
        return replace(new, groups=groups, drawn=new.drawn + earlier, metrics=metrics)

    def state(self) -> State:
        return self.source.state() | {"replay": [vars(each) for each in self.queue.held]}

    def restore(self, state: State) -> None:
        self.source.restore(state)
        self.queue.held = [ReplayEntry(**each) for each in state.get("replay", [])]
        if self.queue.cooldown is None:  # the user has ended the reuse
            self.queue.held = [each for each in self.queue.held if not each.uses]
        remedy = "resume for one step without buffer.priority, which empties that queue"
        require_rows([each.group for each in self.queue.held], self.reader_of_rows, "the saved replay queue", remedy)
