"""Rollouts that go on while the trainer updates. A thread starts groups and polls the engines; a step takes them."""

import math
import threading
import time
from functools import partial

from rlcore.core.background import Background, check_cancelled
from rlcore.core.batch import TrainGroup
from rlcore.core.stop import StopRequest
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Stopwatch, drop_metrics, rollout_metrics
from rlcore.rollout.admission import GroupQueue
from rlcore.rollout.draws import Draws
from rlcore.rollout.dynamic_sampling import GroupFilter
from rlcore.rollout.episodes import Episodes
from rlcore.rollout.failures import Outcome
from rlcore.rollout.rollouts import Rollouts, warn_of_failures
from rlcore.rollout.source import Demand, State, Taken
from rlcore.rollout.witnesses import Witnesses
from rlcore.workflows.event_loop import Work, event_loop


class AsyncSource:
    """Nothing starts before the first `take`, and nothing that the run's last step would not train on."""

    def __init__(
        self, draws: Draws, rollouts: Rollouts, queue: GroupQueue, keep: GroupFilter | None, stop: StopRequest
    ) -> None:
        self._draws, self._rollouts, self._queue, self._filter, self._stop = draws, rollouts, queue, keep, stop
        self._watch, self._witnesses, self._loop = rollouts.new_watch(), Witnesses(), event_loop()
        self._thread, self._error = Background(self._generate, "rollout"), list[Exception]()
        self._news = threading.Event()  # for the step that waits
        self._lock = threading.Lock()  # of the draws, the queue and all below
        self._playing: dict[Work, Episodes] = {}
        self._restored: list[Group] = []
        self._dropped: list[Group] = []  # since the last step, like the next two
        self._failures: list[Outcome] = []
        self._most_dropped = math.inf

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        depth = self._begin(demand)
        while True:
            self._rollouts.meanwhile()
            if self._error:
                raise self._error[0]
            self._news.clear()
            self._collect(clock)
            with self._lock:
                if (batch := self._queue.take(short=self._has_dropped_too_many)) is not None:
                    self._stop.check()  # a scheduler's SIGTERM reaches the reward's processes too
                    return self._handed_over(batch, demand, depth, clock)
            with clock("rollout"):
                self._news.wait(0.2)

    def state(self) -> State:
        """A group with a failed sample is played again: the cause may be the very signal that has ended the run."""
        with self._lock:
            finished = self._queue.finished
            whole = [group for group in finished if all(each.failure in (None, "limit") for each in group.samples)]
            return self._draws.state() | {"finished": self._restored + whole}

    def restore(self, state: State) -> None:
        self._draws.restore(state)
        self._restored = [group for group in state.get("finished", []) if self._draws.is_owed(group.draw)]

    def close(self) -> None:
        if self._thread.ident:
            self._thread.cancel()
        self._loop.cancel(list(self._playing))

    def _begin(self, demand: Demand) -> int:
        """Returns how many groups were waiting."""
        with self._lock:
            self._queue.begin_step(demand.version, demand.groups, demand.steps_after)
            self._most_dropped = self._filter.most_draws(demand.groups) if self._filter else math.inf
            for group in sorted(self._restored, key=lambda group: (group.version, group.draw)):
                if self._queue.adopt(group):  # else its prompt is sampled anew
                    self._draws.mark_begun(group.draw)
            self._restored, depth = [], len(self._queue.finished)
            self._admit()
        if not self._thread.ident:
            self._thread.start()
        return depth

    def _handed_over(self, batch: list[Group], demand: Demand, depth: int, clock: Stopwatch) -> Taken:
        dropped, failures, self._dropped, self._failures = self._dropped, self._failures, [], []
        drawn, failed = batch + dropped, sum(group.has_failed for group in dropped)
        self._draws.close(drawn)
        warn_of_failures(failures, drawn)
        metrics = rollout_metrics(drawn, batch) | {"buffer/depth": depth, "buffer/running": self._queue.running}
        metrics |= drop_metrics({"failed": failed, "filtered": len(dropped) - failed})
        if self._filter:
            self._filter.check_part(drawn)
            metrics |= self._filter.conclude(len(batch), demand.groups, len(drawn))
        return Taken(batch, drawn, metrics, partial(self._witnesses_of, demand.version, clock))

    def _witnesses_of(self, version: int, clock: Stopwatch) -> list[TrainGroup]:
        """It is called within an update, so it must not raise. If it finds none, the next step tries again."""
        if not self._witnesses.is_due(version):
            return []
        with clock("trainer_wait"):
            while not self._witnesses.suffice(version) and self._is_generating() and not self._stop.is_due():
                time.sleep(0.02)
        return self._witnesses.take(version)

    def _is_generating(self) -> bool:
        """An episode that waits for a tool does not count."""
        with self._lock:
            is_asked = any(not turn.done() for episodes in self._playing.values() for turn in list(episodes.turns))
        return is_asked and self._thread.is_alive()

    @property
    def _has_dropped_too_many(self) -> bool:
        return len(self._dropped) >= self._most_dropped

    def _generate(self) -> None:
        rollouts = self._rollouts
        has_users_code = any(own.spec.is_multi_turn for own in self._draws.sets.values())
        try:
            while True:
                check_cancelled()
                if not rollouts.reward_model:  # that may share the trainer's ranks, so it must wait for a step
                    self._collect(Stopwatch())
                with self._lock:
                    self._admit()
                self._loop.catch_up(check_cancelled, rollouts.recipe.workflow.timeout if has_users_code else math.inf)
                rollouts.relay.exchange()
        except Exception as error:
            self._error.append(error)
            self._news.set()

    def _admit(self) -> None:
        for assignment in self._draws.assign(0 if self._has_dropped_too_many else self._queue.room):
            episodes = self._rollouts.episodes([assignment], self._watch, self._witnesses.note)
            self._queue.start(assignment.draw)
            self._playing[work := self._loop.start(episodes.run())] = episodes
            work.future.add_done_callback(self._wake)

    def _wake(self, _: object) -> None:
        self._news.set()
        self._rollouts.relay.news.set()

    def _collect(self, clock: Stopwatch) -> None:
        with self._lock:
            ended = {work: self._playing.pop(work) for work in list(self._playing) if work.future.done()}
        if not ended:
            return
        for work in ended:
            work.future.result()
        groups, failures = self._rollouts.conclude(list(ended.values()), self._watch, clock)
        with self._lock:
            self._failures += failures
            for group in groups:
                if group.has_failed or (self._filter and not self._filter.keeps(group)):
                    self._queue.drop(group.draw)
                    self._dropped.append(group)
                else:
                    self._queue.finish(group)
        self._wake(None)
