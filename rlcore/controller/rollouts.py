"""From tasks to scored groups: generate, decode, reward."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rlcore.controller.reward import Reward
from rlcore.core.engine import Engine, Request, Sampling, Stream, generate
from rlcore.core.errors import RunError
from rlcore.core.trajectory import Group, Sample, Trajectory
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Stopwatch
from rlcore.tasks.chat import ChatFormat
from rlcore.tasks.reward_function import RewardInputs
from rlcore.tasks.scorer import RewardFailure
from rlcore.tasks.task_set import Task

MAX_FAILURES_IN_A_ROW = 64  # so that a reward that always hangs does not cost its deadline for a whole batch


class RewardBroken(RunError):
    """The reward fails so often that there is no point in calling it further."""


@dataclass
class Rollouts:
    engine: Engine
    chat: ChatFormat
    reward: Reward
    seed: int
    meanwhile: Callable[[], None] = lambda: None  # called between polls; it may raise to abandon the rollout
    _request_ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def run(
        self, tasks: Mapping[int, Task], group_size: int, sampling: Sampling, clock: Stopwatch, whole_batch: int = 0
    ) -> list[Group]:
        """One group for each task, which is keyed by its draw number.

        The tasks may only top up a batch of `whole_batch` groups. If so few all fail, the reward need not be broken.
        """
        patience = min(max(len(tasks), whole_batch) * group_size, MAX_FAILURES_IN_A_ROW)
        with clock("rollout"):
            requests = [
                Request(next(self._request_ids), task.prompt_ids, sampling, Stream(self.seed, draw, sample))
                for draw, task in tasks.items()
                for sample in range(group_size)
            ]
            trajectories = generate(self.engine, requests, self.meanwhile)
        with clock("reward"):
            own_tasks = [tasks[request.stream.draw] for request in requests]
            samples = iter(self._score(own_tasks, trajectories, sampling, patience))
        return [
            Group(draw, task.prompt, task.prompt_ids, tuple(itertools.islice(samples, group_size)))
            for draw, task in tasks.items()
        ]

    def _score(
        self, tasks: list[Task], trajectories: list[Trajectory], sampling: Sampling, patience: int
    ) -> list[Sample]:
        batch = []
        for task, trajectory in zip(tasks, trajectories, strict=True):
            ids = trajectory.ids
            response = task.reply_prefix + self.chat.decode(ids[:-1] if ids[-1] in sampling.stop_ids else ids)
            batch.append(_reward_inputs(task, response, trajectory))
        samples, failures, in_a_row = [], [], 0
        for task, trajectory, inputs, score in zip(tasks, trajectories, batch, self.reward.scores(batch), strict=True):
            if isinstance(score, RewardFailure):
                failures.append(f"on {task.where}:\n{score.reason}")
                in_a_row += 1
                if in_a_row == patience:
                    raise RewardBroken(f"the reward failed {in_a_row} time(s) in a row, first {failures[-in_a_row]}")
                samples.append(Sample(trajectory, inputs.response, None))
            else:
                in_a_row = 0
                samples.append(Sample(trajectory, inputs.response, score))
        if failures:
            count = f"{len(failures)} of {len(samples)}"
            warn(f"the reward failed for {count} samples, which are left out; first {failures[0]}")
        return samples


def _reward_inputs(task: Task, response: str, trajectory: Trajectory) -> RewardInputs:
    questions = [message["content"] for message in task.messages if message["role"] == "user"]
    return RewardInputs(
        prompt=questions[-1] if questions else "",
        response=response,
        answer=task.answer,
        row=task.row,
        messages=[*task.messages, {"role": "assistant", "content": response}],
        finish_reason=trajectory.finish_reason,
    )
