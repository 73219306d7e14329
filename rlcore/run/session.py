"""The calls that a training loop is written on: rlcore's own (`train.py`), or a user's."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from rlcore.algorithms.shaping import is_trained_on
from rlcore.checkpoints.saving import Checkpoints
from rlcore.config.schema.learning import AlgorithmConfig
from rlcore.core.batch import TrainGroup
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.files import expanded
from rlcore.core.roles import Role, kind_of, spec_of
from rlcore.core.stop import Stopped, StopRequest
from rlcore.core.trajectory import Group, TokenValues
from rlcore.core.workers import Worker
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics, rollout_metrics, token_count
from rlcore.rollout.failures import Floors
from rlcore.rollout.source import BatchRequest, State, StepGroups
from rlcore.run.batches import as_batch, supervised_batch
from rlcore.run.evaluation import evaluate_all
from rlcore.run.folder import RunFolder
from rlcore.run.guard import LogprobGuard, logprob_bound
from rlcore.run.learner import Learner
from rlcore.run.log import RunLog
from rlcore.run.meter import StepMeter
from rlcore.run.models import dealt, own_ranks_first
from rlcore.run.phases import Phase, phases_of
from rlcore.run.resolve import ResolvedRun
from rlcore.run.route_choice import with_routes
from rlcore.run.runtime import Runtime

AnyGroup = TypeVar("AnyGroup", Group, TrainGroup)


@dataclass
class _OpenStep:
    number: int
    phase: Phase
    taken: list[StepGroups] = field(default_factory=list)
    batch: list[TrainGroup] | None = None
    metrics: Metrics = field(default_factory=dict)
    gradients_of: Role | None = None  # between `forward_backward` and `step`
    updated: set[Role] = field(default_factory=set)


class Session:
    """A run's models, engines and folder, with the calls that a training loop needs. `rlcore.session` makes one.

    A *step* samples groups, and makes one or more updates on them. `finish_step` ends it. Once a step has made an
    update, the next call of `generate`, `batch`, `evaluate` or `save` also ends it.
    """

    def __init__(
        self,
        run: ResolvedRun,
        runtime: Runtime,
        folder: RunFolder,
        log: RunLog,
        checkpoints: Checkpoints,
        stop: StopRequest,
    ) -> None:
        recipe = self._recipe = run.recipe
        self._data, self._runtime, self._folder, self._log = run.data, runtime, folder, log
        self._checkpoints, self._stop, self._decode = checkpoints, stop, run.placed.models["policy"].chat.decode
        # A store's groups come from no engine of this run, so their log-probs prove nothing about its weight sync.
        is_corrected = not runtime.rollouts and recipe.algorithm.behave_imp_weight_cap
        guard = LogprobGuard(math.inf if is_corrected else logprob_bound(recipe), only_warns=not runtime.rollouts)
        self._learner = Learner(runtime.models, guard, recipe.algorithm.has_sampled_kl)
        self._meter = StepMeter(runtime, self._learner, recipe.run.profile_steps, folder.path / "traces")
        self._phases = phases_of(run, runtime, folder, stop)
        self._floors = runtime.rollouts.floors if runtime.rollouts else Floors()
        self._open: _OpenStep | None = None
        self._named_as_missed, self._has_ended = set[Role](), False
        self._unlogged: Metrics = {}  # of the last finished step, which an evaluation may still add to
        self._progress = self._progress_at(0)  # of the last finished step: `generate` moves a source on at once

    @property
    def run_dir(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def steps(self) -> range:
        """The numbers of the steps that are left. A new run starts at 1, and a resumed run after its checkpoint."""
        return range(self._finished + 1 + bool(self._open and self._open.updated), self._phases[-1].steps.stop)

    @property
    def trained_models(self) -> list[Role]:
        """The models that the current step updates, in order: `critic` if the run has one, and then `policy`."""
        step = self._current_step()
        return list(step.phase.learning_rates(step.number))

    def generate(self, prompts: int | None = None) -> list[Group]:
        """Sample and score a group for each of the next prompts. For SFT and DPO, return the next rows instead.

        If the policy has changed, the engines first get its weights.

        :param prompts: the number of prompts, in place of `train.prompts_per_step`. An asynchronous run refuses it.
        """
        self._finish_step_if_updated("generate")
        self._write_metrics()
        if prompts is not None and (prompts < 1 or self._recipe.rollout.max_staleness):
            raise UserError(
                f"generate(prompts={prompts}) needs a number of at least 1, and works only with rollout.max_staleness=0"
            )
        self._checkpoints.commit_if_written()
        self._stop.check()
        step = self._current_step()
        phase, clock = step.phase, self._meter.clock
        request = BatchRequest(prompts or phase.train.prompts_per_step, self._finished, phase.steps[-1] - step.number)
        if phase.objective == "reinforcement":
            self._update_engines()
        with clock("trainer_wait"):
            step.taken.append(taken := phase.source.take(request, clock))
        self._checkpoints.commit_if_written()
        self._stop.check()
        drawn = [group for each in step.taken for group in each.drawn]
        self._log.write_samples(step.number, drawn, self._decode)
        step.metrics |= taken.metrics
        if len(step.taken) > 1 and phase.objective == "reinforcement":
            step.metrics |= rollout_metrics(drawn, [group for each in step.taken for group in each.groups])
        return taken.groups

    def logprobs(self, groups: Sequence[Group], model: Role = "policy") -> list[list[TokenValues]]:
        """Compute log-probs. `result[group][sample]` is an array with one for each token that the model wrote.

        :param model: `policy`, or `reference` or `teacher` if the recipe has one. With several teachers, each group
            gets the teacher of its set. `critic` gives the critic's values instead of log-probs.
        """
        self._check_order("logprobs")
        models = self._runtime.models
        if model not in (known := dict.fromkeys(kind_of(role) for role in models if spec_of(role).column)):
            raise UserError(f"logprobs(model={model!r}): this recipe's models are {', '.join(known)}")
        batch = as_batch(groups)
        shares = dealt(with_routes(_written(batch)), models, kind_of(model))
        running = [models[role].forward(shares[role]) for role in own_ranks_first(shares, models)]
        outputs = {key: values for each in running for key, values in each.result().items()}
        nothing = np.zeros(0, np.float32)
        return [
            [outputs[each.key][each.trajectory.mask] if each.key in outputs else nothing for each in group.samples]
            for group in batch
        ]

    def batch(
        self,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[Any]] | None = None,
        *,
        objective: Literal["sft"] | None = None,
    ) -> list[TrainGroup]:
        """Prepare groups for the loss: add their advantages, and the outputs of the reference, critic and teacher.

        The result is a list with an entry for each group that has a sample to train on. You can pass all of it or any
        part of it to `forward_backward`.

        :param advantages: your own, in place of those from the recipe's estimator. `advantages[group][sample]` is a
            number, or an array with one for each token that the model wrote. The entry of a sample that is left out is
            ignored.
        :param objective: `sft` trains on these samples with the SFT loss instead of the recipe's, whatever their
            scores.
        """
        self._finish_step_if_updated("batch")
        step = self._current_step()
        self._refuse_a_step_without_generate(step)
        phase, groups, batch = step.phase, list(groups), list[TrainGroup]()
        if advantages is not None and not phase.estimator:
            raise UserError(f"batch() takes no advantages in step {step.number}, which does no reinforcement learning")
        if objective is not None:
            self._check_that_it_can_imitate(objective, has_advantages=advantages is not None)
            groups = _written(groups)
        if not phase.optimizers:  # run.mode=explore
            return batch
        with self._meter.clock("update"):
            if (chosen := objective or phase.objective) != "reinforcement":
                batch = supervised_batch(groups, self._runtime.models, chosen)
            elif phase.estimator:
                given = None if advantages is None else _of_trained_samples(groups, advantages, phase.estimator.config)
                is_frozen = "policy" not in self.trained_models
                batch, metrics = phase.estimator.batch(groups, self._finished, policy_is_frozen=is_frozen, given=given)
                step.metrics |= metrics
            self._learner.begin(batch, chosen, self._finished, step.taken[-1].recent_replies if step.taken else list)
        step.batch = batch
        return list(batch)

    def minibatches(self, batch: Sequence[TrainGroup]) -> Iterator[list[TrainGroup]]:
        """Split the batch into `train.minibatches` parts, once for each of `train.update_epochs`.

        Each epoch after the first shuffles the groups.
        """
        step = self._current_step()
        train, order = step.phase.train, np.arange(len(batch))
        generator = np.random.default_rng((train.seed, step.phase.steps.index(step.number) + 1))
        for _ in range(train.update_epochs):
            yield from ([batch[index] for index in part] for part in np.array_split(order, train.minibatches))
            order = generator.permutation(len(batch))

    def forward_backward(self, minibatch: Sequence[TrainGroup], model: Role = "policy") -> None:
        """Compute the gradient of the recipe's loss. `step` must be the next call.

        The mini-batch may have any size: rlcore splits it over the ranks and into micro-batches, and sums the
        gradients.

        :param model: which of `trained_models` to compute the gradient for.
        """
        self._check_order("forward_backward")
        step, minibatch = self._open, list(minibatch)
        if not step or step.batch is None or not set(map(id, minibatch)) <= set(map(id, step.batch)):
            raise UserError("forward_backward() takes only groups that the last batch() of this step has returned")
        if len(set(map(id, minibatch))) < len(minibatch):
            raise UserError("forward_backward() was given a group twice")
        if model not in self.trained_models:
            trained = ", ".join(self.trained_models)
            raise UserError(f"forward_backward(model={model!r}): step {step.number} trains only these: {trained}")
        with self._meter.clock("update"):
            self._learner.compute_gradients(minibatch, model)
        step.gradients_of = model

    def step(self, lr: float | None = None) -> None:
        """Apply the gradient of the last `forward_backward`. If the gradient is not finite, the update is skipped.

        :param lr: the learning rate for this update, in place of the recipe's schedule.
        """
        step = self._open
        if not step or not (model := step.gradients_of):
            raise UserError("step() has no gradient to apply; call forward_backward() first")
        if lr is not None and not 0 <= lr < math.inf:
            raise UserError(f"step(lr={lr}) needs a finite number of at least 0")
        step.gradients_of = None
        step.updated.add(model)
        with self._meter.clock("update"):
            self._learner.apply(model, step.phase.learning_rates(step.number)[model] if lr is None else float(lr))

    def finish_step(self, metrics: Mapping[str, float] | None = None) -> Metrics:
        """End the current step, and return its metrics. After the run's last step, this also writes `final/`.

        :param metrics: metrics of your own, which are logged with rlcore's.
        """
        self._check_order("finish_step")
        if not (step := self._open):
            raise UserError(
                "finish_step() has no step to end; call it before evaluate() and save(), because they end the step too"
            )
        own = {str(name): float(value) for name, value in (metrics or {}).items()}
        if "step" in own:
            raise UserError("finish_step() cannot log a metric named step, which holds the step's number")
        self._refuse_a_step_without_generate(step)
        if step.updated and (missed := set(self.trained_models) - step.updated - self._named_as_missed):
            self._named_as_missed |= missed
            warn(
                f"step {step.number} has not updated the {min(missed)}; call forward_backward() for each model in "
                "trained_models"
            )
        if step.batch is not None:
            with self._meter.clock("update"):
                step.metrics |= self._learner.finish()
        step.metrics |= self._meter.end(step.number, sum(token_count(each.drawn) for each in step.taken))
        if step.number == self._phases[-1].steps[-1]:  # before anything else can fail
            self._write_final()
        elif step.number == step.phase.steps[-1]:
            self._runtime.models["policy"].ranks.call_all(Worker.end_warm_up).result()
        self._open, self._progress, self._unlogged = None, self._progress_at(step.number), step.metrics | own
        return dict(self._unlogged)

    def evaluate(self, *, if_due: bool = False) -> Metrics:
        """Evaluate the policy on `eval.sets`, and log and return the metrics.

        :param if_due: evaluate only if `eval.every` asks for it, or if training is about to begin or has just ended.
        """
        self._finish_step_if_updated("evaluate")
        step, every, metrics = self._finished, self._recipe.eval.every, {}
        is_due = step in (0, *(phase.steps[-1] for phase in self._phases)) or (every > 0 and step % every == 0)
        try:
            if not if_due or (is_due and step not in self._log.evaluations):
                if self._data.eval_tasks:
                    self._update_engines()
                metrics = evaluate_all(self._runtime, self._recipe, self._data, may_skip=step > 0)
                self._unlogged |= metrics
                self._progress = self._progress | {"floors": self._floors.state()}  # held-out sets have theirs too
        finally:  # an evaluation that is abandoned is made up for when the run resumes
            self._write_metrics()
        self._checkpoints.check_best_metric(step)
        if step == self._first:  # the last start may have ended between a commit and its pruning
            self._checkpoints.prune()
        return metrics

    def save(self, model_dir: str | os.PathLike[str] | None = None, *, if_due: bool = False) -> None:
        """Save a checkpoint of the last finished step, from which the run can resume.

        :param model_dir: instead of a checkpoint, write the policy to this new folder in Hugging Face's format.
        :param if_due: save only if the recipe's `checkpoint` block asks for it now. Only such a save can go on in the
            background during the next rollout.
        """
        self._finish_step_if_updated("save")
        self._write_metrics()
        if model_dir is not None:
            if (path := expanded(os.fspath(model_dir)).absolute()).exists():
                raise UserError(f"save(): {path} already exists, and is not overwritten; choose a new folder")
            self._runtime.models["policy"].ranks.call_all(Worker.save_policy, path).result()
        elif if_due:
            self._checkpoints.save_if_due(self._progress)
        elif self._recipe.checkpoint.enabled:
            self._save_now()
        else:
            raise UserError("save() cannot write a checkpoint with checkpoint.enabled=false; name a model_dir instead")

    @contextmanager
    def continuing(self, progress: State | None) -> Iterator[None]:
        """Around the loop. Only `generate` and `evaluate` can be stopped, so the ranks then hold a finished step."""
        if progress:
            self._learner.restore(progress["learner"])
            self._floors.restore(progress.get("floors", {}))
            for phase, state in zip(self._phases, progress["phases"], strict=True):
                phase.restore(state)
            self._progress = self._progress_at(progress["step"])
        del progress  # its groups take gigabytes, and must go once they have been trained on
        self._first = self._finished
        if not self.steps:
            self._write_final()
        try:
            yield
            if self._open:
                self._open.gradients_of = None  # a gradient that was never applied has changed nothing
            self._finish_step_if_updated("")
            if self._open:
                warn(
                    f"step {self._open.number} has no update, so the run ends before it; to skip a step on purpose, "
                    "call finish_step()"
                )
        except SourceFailed:  # a judge or a database that is down costs no training
            self._save_now()
            raise
        except Stopped as stop:
            self._save_now()
            if not self._recipe.checkpoint.enabled or not self._checkpoints.newest():
                raise
            outcome = f"a run with run.dir={self._folder.path} continues from step {self._finished}"
            raise Stopped(stop.status, outcome, made_progress=self._finished > self._first) from None
        finally:
            self._has_ended = True
            self._write_metrics()
        self._save_now()
        if not self.steps:
            self._folder.mark(finished_at=self._finished)

    @property
    def _finished(self) -> int:
        """The number of finished steps, which is also the version of the policy's weights at a step's start."""
        return int(self._progress["step"])

    def _current_step(self) -> _OpenStep:
        if not self._open:
            if not self.steps:
                raise UserError(f"the run has ended with step {self._finished}; for more, raise train.steps")
            self._write_metrics()
            number = self.steps[0]
            self._open = _OpenStep(number, next(phase for phase in self._phases if number in phase.steps))
            self._meter.begin(number)
        return self._open

    def _finish_step_if_updated(self, call: str) -> None:
        self._check_order(call)
        if self._open and self._open.updated:
            self.finish_step()

    def _check_order(self, call: str) -> None:
        """Refuses a call after the session's end, or between `forward_backward` and `step`.

        Another backward pass would replace the gradient, and with `train.offload` any other pass would drop it.
        """
        if self._has_ended:
            raise UserError(f"{call}() came after the session's end; call it inside the `with` block")
        if self._open and self._open.gradients_of:
            raise UserError(f"{call}() cannot come between forward_backward() and step(); call step() first")

    def _check_that_it_can_imitate(self, objective: str, *, has_advantages: bool) -> None:
        if objective != "sft":
            raise UserError(f"batch(objective={objective!r}) must be 'sft', or None for the recipe's loss")
        if has_advantages:
            raise UserError("batch(objective='sft') takes no advantages; leave out the samples that you do not want")
        if "critic" in self.trained_models:
            raise UserError("batch(objective='sft') gives the critic nothing to learn; use an algorithm without one")

    def _refuse_a_step_without_generate(self, step: _OpenStep) -> None:
        """The groups that the engines have begun are due in the coming steps, and would be too old afterwards."""
        runs_ahead = self._runtime.rollouts and self._runtime.rollouts.orchestrator.runs_ahead
        if runs_ahead and step.phase.objective == "reinforcement" and not step.taken:
            raise UserError(
                f"with rollout.max_staleness, each step must begin with generate(), but step {step.number} did not "
                "call it"
            )

    def _update_engines(self) -> None:
        with self._meter.clock("weight_sync"):
            self._runtime.update_engines(self._finished if self._recipe.trains else 0)

    def _write_metrics(self) -> None:
        metrics, self._unlogged = self._unlogged, {}
        if metrics:
            self._log.write_metrics(self._finished, metrics)

    def _write_final(self) -> None:
        if self._recipe.trains:
            with self._folder.replacing_final() as new:
                self._runtime.models["policy"].ranks.call_all(Worker.save_policy, new).result()

    def _save_now(self) -> None:
        self._write_metrics()
        self._checkpoints.begin(self._progress)
        self._checkpoints.commit()

    def _progress_at(self, step: int) -> State:
        phases = [phase.state() for phase in self._phases]
        return {"step": step, "learner": self._learner.state(), "phases": phases, "floors": self._floors.state()}


def _written(groups: Sequence[AnyGroup]) -> list[AnyGroup]:
    """With only the samples in which the model has written something."""
    kept = (replace(each, samples=tuple(own for own in each.samples if own.trajectory.scored)) for each in groups)
    return [group for group in kept if group.samples]


def _of_trained_samples(
    groups: Sequence[Group], advantages: Sequence[Sequence[Any]], config: AlgorithmConfig
) -> list[Any]:
    try:
        pairs = [
            pair for group, own in zip(groups, advantages, strict=True) for pair in zip(group.samples, own, strict=True)
        ]
    except (TypeError, ValueError):
        raise UserError(
            "batch(): advantages must have an entry for each group, with one for each of its samples"
        ) from None
    return [advantage for sample, advantage in pairs if is_trained_on(sample, config)]
