"""Dynamic sampling: the groups that a filter drops are replaced by further ones."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from rlcore.algorithms.filters import keeps
from rlcore.algorithms.formula import Formula
from rlcore.config.schema.learning import DynamicSamplingConfig
from rlcore.core.errors import RunError, suggest
from rlcore.core.trajectory import Group
from rlcore.monitor.console import advise, warn
from rlcore.monitor.metrics import Metrics, rollout_metrics

SLOW_SECONDS = 1.0  # for one group; a step of 512 prompts would then spend over eight minutes in the filter
_KEY = "algorithm.dynamic_sampling"


class DynamicSampling:
    def __init__(self, config: DynamicSamplingConfig, group_filter: Formula) -> None:
        self._config, self._filter = config, group_filter
        self._seconds, self._has_warned = 0.0, False  # in the user's filter, since the last report

    def fill(self, count: int, sample: Callable[[int], list[Group]]) -> tuple[list[Group], list[Group], Metrics]:
        """Sample in rounds until `count` groups are kept. Returns those, all that were drawn, and the metrics.

        An asynchronous run replaces each dropped group instead.
        """
        drawn, kept, rounds = list[Group](), list[Group](), 0
        while len(kept) < count and rounds <= self._config.retries:
            groups = sample(math.ceil((count - len(kept)) * self._config.oversample))
            drawn += groups
            kept += filter(self._keeps, groups)
            self.check_part(drawn)
            rounds += 1
        metrics = self.report(len(kept), count, len(drawn)) | {"rollout/rounds": rounds}
        return kept[:count], drawn, rollout_metrics(drawn, kept[:count]) | metrics

    async def decide(self, group: Group) -> bool:
        """Whether to keep it. The user's filter runs in a thread, since the event loop serves every episode."""
        if self._filter.is_builtin:
            return self._keeps(group)
        verdict = Future[bool]()

        def call() -> None:
            if verdict.set_running_or_notify_cancel():
                try:
                    verdict.set_result(self._keeps(group))
                except BaseException as error:
                    verdict.set_exception(error)

        threading.Thread(target=call, name="filter", daemon=True).start()  # one that hangs must not keep the process
        return await asyncio.wrap_future(verdict)

    def most_draws(self, count: int) -> int:
        """Those of all rounds, if no group were kept."""
        return math.ceil(count * self._config.oversample) * (self._config.retries + 1)

    def check_part(self, groups: list[Group]) -> None:
        scores = [sample.score for group in groups for sample in group.samples if sample.score]
        name, known = self._config.part, {"score", *(name for score in scores for name in score.parts)}
        if scores and name not in known:
            raise RunError(f"{_KEY}.part={name}, but the reward returned no such part; {suggest(name, sorted(known))}")

    def report(self, kept: int, wanted: int, drawn: int) -> Metrics:
        """Warns or raises if the step is short of groups."""
        config, is_builtin = self._config, self._filter.is_builtin
        if kept < wanted:
            rule = f"differ in their {config.part}" if is_builtin else f"pass the filter {self._filter.name}"
            shortage = (
                f"after {_KEY}.retries={config.retries}, only {kept} of {drawn} groups {rule}, but a step needs "
                f"{wanted}"
            )
            if config.when_short == "stop":
                cause = (
                    "The tasks are too easy or too hard, so use others"
                    if is_builtin
                    else "Make the filter keep more groups"
                )
                raise RunError(f"{shortage}. {cause}; or set {_KEY}.when_short=train")
            advise(f"{shortage}; " + ("this step trains on those groups" if kept else "this step trains on nothing"))
        seconds, self._seconds = self._seconds, 0.0
        metrics: Metrics = {"rollout/filtered_ratio": 1 - kept / drawn, "rollout/groups": min(kept, wanted)}
        return metrics if is_builtin else metrics | {"time/filter": seconds}

    def _keeps(self, group: Group) -> bool:
        if self._filter.is_builtin:
            return keeps(self._filter, group)
        began, alarm = time.perf_counter(), threading.Timer(SLOW_SECONDS, self._warn_of_slowness)
        alarm.daemon = True
        alarm.start()  # it also tells of a filter that never returns
        try:
            return keeps(self._filter, group)
        finally:
            alarm.cancel()
            self._seconds += time.perf_counter() - began

    def _warn_of_slowness(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._filter.label} takes over {SLOW_SECONDS:g} s for a group, and the step waits for it; see "
                "time/filter. Move the slow work into the reward, whose calls run in parallel, and return its result "
                "as a part of the reward"
            )
