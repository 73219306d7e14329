"""Writing a source's groups to a store, and taking groups from one."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rlcore.buffer.store import Store
from rlcore.config.schema.experience import BufferConfig
from rlcore.core.errors import SourceFailed
from rlcore.core.trajectory import Group
from rlcore.monitor.console import say, warn
from rlcore.monitor.metrics import Stopwatch, drop_metrics, rollout_metrics
from rlcore.rollout.source import Demand, Source, State, Taken

_POLL_SECONDS = 0.5


class StoreExhausted(SourceFailed):
    pass


@dataclass
class _AtAPosition:
    """Writer and reader keep it alike, so a trainer that starts from a writer's checkpoint gets the next groups."""

    store: Store
    _position: int = field(default=0, init=False)

    def state(self) -> State:
        return {"store": {"id": self.store.id, "position": self._position}}

    def restore(self, state: State) -> None:
        saved = state.get("store")
        self._position = saved["position"] if saved and saved["id"] == self.store.id else 0


@dataclass
class StoringSource(_AtAPosition):
    """Groups are stored before they are trained on, so those of a step that crashes are there."""

    source: Source
    run: str

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        taken = self.source.take(demand, clock)
        with clock("store"):
            if taken.groups:
                self._position = self.store.append(taken.groups, self.run, demand.version + 1)
        return replace(taken, metrics=taken.metrics | {"buffer/position": self._position})

    def state(self) -> State:
        return self.source.state() | super().state()

    def restore(self, state: State) -> None:
        self.source.restore(state)
        super().restore(state)


@dataclass
class StoredSource(_AtAPosition):
    """Each of the store's groups once, in the order of their arrival."""

    config: BufferConfig
    meanwhile: Callable[[], None]  # it may raise to end a wait

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        start = self._position
        with clock("store"):
            depth = self.store.count() - start
            groups = self._read(demand)
        expired, name = self._position - start - len(groups), f"buffer.store={self.store.name}"
        if not groups:
            cause = f"all {start} are used. Explore more, raise buffer.wait_seconds"
            if expired:
                cause = f"its last {expired} are older than buffer.max_age={self.config.max_age}. Raise that"
            raise StoreExhausted(
                f"{name} has no group left for step {demand.version + 1}: {cause}, "
                "or lower train.steps to finish the run"
            )
        if len(groups) < demand.groups:
            warn(f"{name} has only {len(groups)} of {demand.groups} groups left for step {demand.version + 1}")
        metrics = {"buffer/depth": depth, "buffer/position": self._position} | drop_metrics({"expired": expired})
        return Taken(groups, groups, rollout_metrics(groups, groups) | metrics)

    def _read(self, demand: Demand) -> list[Group]:
        limit, patience, has_said = self.config.max_age, self.config.wait_seconds, False
        groups, end = list[Group](), time.monotonic() + patience
        while len(groups) < demand.groups:
            self.meanwhile()
            if new := self.store.read(self._position, demand.groups - len(groups)):
                self._position, end = self._position + len(new), time.monotonic() + patience
                groups += [group for group in new if limit is None or demand.version - group.version <= limit]
            elif time.monotonic() >= end:
                break
            else:
                if not has_said and time.monotonic() > end - patience + 10:
                    say(f"waiting for explorers, up to buffer.wait_seconds={patience:g}")
                    has_said = True
                time.sleep(_POLL_SECONDS)
        return groups
