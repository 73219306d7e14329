"""A priority queue between another source and the update."""

from dataclasses import dataclass, replace

from rlcore.buffer.replay import ReplayEntry, ReplayQueue
from rlcore.monitor.metrics import Stopwatch, drop_metrics, sample_metrics
from rlcore.rollout.source import Demand, Source, State, Taken
from rlcore.run.store_sources import StoreExhausted


@dataclass(frozen=True)
class ReplaySource:
    source: Source
    queue: ReplayQueue
    new_per_step: int

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        queue, available = self.queue, self.queue.available(demand.version)
        try:
            new = self.source.take(demand._replace(groups=max(self.new_per_step, demand.groups - available)), clock)
        except StoreExhausted:
            if not available:
                raise
            new = Taken([], [], {})
        depth = len(queue.held) + new.metrics.get("buffer/depth", 0)
        queue.add(new.groups)
        queue.dropped.update(expired=0, evicted=0)
        batch = queue.take(demand.groups, demand.version)
        groups, is_new = [each.group for each in batch], set(map(id, new.groups))
        metrics = new.metrics | drop_metrics(queue.dropped, new.metrics) | {"buffer/depth": depth}
        metrics["buffer/replayed"] = sum(each.uses > 0 for each in batch)
        if "rollout/groups" in metrics:
            metrics["rollout/groups"] = len(groups)
        if groups:
            metrics["actor/task_reward"] = sample_metrics(groups)["reward"]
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
