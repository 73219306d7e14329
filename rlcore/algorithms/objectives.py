"""What a model is trained on. An objective is a sum over a micro-batch, with a denominator for the mini-batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlcore.algorithms import policy_losses
from rlcore.algorithms.formula import Formula
from rlcore.algorithms.importance import ImportanceWeights
from rlcore.algorithms.kl import token_kl
from rlcore.algorithms.registry import policy_loss_for
from rlcore.config.schema import Recipe
from rlcore.config.schema.learning import AlgorithmConfig
from rlcore.core.batch import Counts, TrainSample
from rlcore.core.devices import on_device
from rlcore.core.errors import RunError
from rlcore.core.roles import ObjectiveName
from rlcore.core.trajectory import TokenValues


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Its tensors are fp32 [scored]: the scored tokens of all samples, in order."""

    outputs: Tensor  # the policy's log-probs, or the critic's values, under the weights being trained
    entropy: Tensor
    full_logprobs: Tensor  # over the whole vocabulary; they differ from `outputs` where a token has a support
    lengths: list[int]  # scored tokens of each sample that has any
    chain_lengths: list[int]  # the same tokens by chain; no split of the batch parts a chain
    episode_lengths: list[int]  # like `lengths`, but with the parts of a tree that run elsewhere
    task_sets: list[str]  # one for each of `lengths`
    gather: Callable[[Callable[[TrainSample], TokenValues | None]], Tensor | None]
    statistics: Mapping[str, float] | None = None  # of the whole batch
    teacher_kl: Tensor | None = None  # over the whole vocabulary, if the objective `has_exact_kl`

    def require(self, field: Callable[[TrainSample], TokenValues | None]) -> Tensor:
        values = self.gather(field)
        assert values is not None
        return values

    def reply_sums(self, per_token: Tensor) -> Tensor:
        return torch.stack([own.sum() for own in per_token.split(self.lengths)])


Terms = dict[str, Tensor]  # "loss" and further metrics; each is logged as the mean of its elements


@dataclass(frozen=True)
class Objective:
    terms: Callable[[LossInputs], Terms]
    denominator: Callable[[Counts], int]  # how many elements "loss" has in the whole mini-batch
    temperature: float = 1.0
    has_sampled_kl: bool = False  # the step's later updates need this pass's log-probs over the whole vocabulary
    has_exact_kl: bool = False


def objectives_for(recipe: Recipe, folder: Path | None = None) -> dict[ObjectiveName, Objective]:
    """`folder` is where a package with the user's loss is looked for."""
    config, rollout = recipe.algorithm, recipe.rollout
    policy_loss = policy_loss_for(config, folder)
    weights = ImportanceWeights.of(recipe, policy_loss)
    reinforcement = partial(_reinforcement, policy_loss, weights, config, rollout.max_new_tokens)
    per_token = config.aggregation == "token"
    return {
        "reinforcement": Objective(
            reinforcement,
            lambda total: total.tokens if per_token else total.sequences,
            rollout.temperature,
            has_sampled_kl=config.has_sampled_kl,
            has_exact_kl=config.has_exact_kl,
        ),
        "value": Objective(partial(_value, recipe.critic.value_clip), lambda total: total.tokens),
        "sft": Objective(_sft, lambda total: total.tokens),
        "dpo": Objective(partial(_dpo, config.dpo_beta), lambda total: total.sequences // 2),
    }


def needs_advantages(recipe: Recipe) -> bool:
    """Whether the whole gradient comes from the advantages, so that a group in which all are 0 can be skipped."""
    config = recipe.algorithm
    others = config.entropy_coef, config.kl_coef and config.kl_in == "loss", recipe.train.load_balancing_coef
    return ":" not in (config.loss or "") and not config.teacher_coef and not any(others)


def _reinforcement(
    policy_loss: Formula, weights: ImportanceWeights, config: AlgorithmConfig, max_new_tokens: int, inputs: LossInputs
) -> Terms:
    logprobs, old = inputs.outputs, inputs.gather(lambda sample: sample.old_logprobs)
    old = logprobs.detach() if old is None else old
    engine = inputs.require(lambda sample: sample.trajectory.logprobs)
    reference = inputs.gather(lambda sample: sample.reference_logprobs)
    advantages = inputs.require(lambda sample: sample.advantages)
    teacher_terms: Terms = {}
    if config.has_sampled_kl:
        teacher_terms["teacher_kl"] = _sampled_teacher_kl(inputs)
        advantages = advantages - config.teacher_coef * teacher_terms["teacher_kl"]
    columns = (logprobs, old, engine, reference, inputs.full_logprobs, advantages, inputs.entropy)
    is_per_token = policy_loss.name in policy_losses.PER_TOKEN  # then one call serves all replies
    lengths = [len(logprobs)] if is_per_token else inputs.chain_lengths
    named = dict(zip(policy_losses.INPUTS, columns, strict=True)) | _on_request(policy_loss, inputs)
    terms = _reply_by_reply(policy_loss, named, lengths, inputs.statistics or {})

    behave_weight = torch.exp(old - engine)
    stale = inputs.gather(lambda sample: None if sample.stale is None else sample.stale.astype(np.float32))
    loss = terms.pop("loss") * weights(behave_weight, stale)
    if config.has_exact_kl:  # it sums over every token that could have been drawn, so it takes no importance weight
        assert inputs.teacher_kl is not None
        teacher_terms["teacher_kl"] = inputs.teacher_kl
        loss = loss + config.teacher_coef * inputs.teacher_kl
    if config.entropy_coef:
        loss = loss - config.entropy_coef * inputs.entropy
    if config.kl_coef and config.kl_in == "loss":
        assert reference is not None
        terms["kl"] = token_kl(inputs.full_logprobs, reference, config)
        loss = loss + config.kl_coef * terms["kl"]
    for name, ratio in {"importance_weight": torch.exp(logprobs - old), "behave_imp_weight": behave_weight}.items():
        terms |= {name: ratio, f"{name}/outside": (ratio < 0.5) | (ratio > 2)}

    if config.aggregation == "sequence":
        loss = inputs.reply_sums(loss) / on_device(np.array(inputs.episode_lengths, np.float32), loss.device)
    elif config.aggregation != "token":
        loss = inputs.reply_sums(loss) / (max_new_tokens if config.aggregation == "constant" else 1)
    return terms | _also_by_set(teacher_terms, inputs) | {"loss": loss, "entropy": inputs.entropy}


def _sampled_teacher_kl(inputs: LossInputs) -> Tensor:
    """The policy's log-prob at the step's start minus the teacher's, both over the whole vocabulary."""
    start = inputs.gather(lambda sample: sample.old_logprobs if sample.full_logprobs is None else sample.full_logprobs)
    start = inputs.full_logprobs.detach() if start is None else start
    return start - inputs.require(lambda sample: sample.teacher_logprobs)


def _also_by_set(terms: Terms, inputs: LossInputs) -> Terms:
    """In a mix, each per-token term is logged for each set too."""
    parts: dict[str, list[Tensor]] = {}
    for name, values in terms.items():
        for task_set, own in zip(inputs.task_sets, values.detach().split(inputs.lengths), strict=True):
            if task_set != "data":
                parts.setdefault(f"set/{task_set}/{name}", []).append(own)
    return terms | {name: torch.cat(own) for name, own in parts.items()}


def _on_request(policy_loss: Formula, inputs: LossInputs) -> dict[str, Tensor]:
    """The tensors that only a loss which names them gets."""
    named = [name for name in ("teacher_logprobs", "old_entropy") if name in policy_loss.inputs]
    columns: dict[str, Tensor] = {name: inputs.require(attrgetter(name)) for name in named}
    if "response_ids" in policy_loss.inputs:
        columns["response_ids"] = inputs.require(attrgetter("trajectory.ids")).long()
    return columns


def _reply_by_reply(
    policy_loss: Formula, columns: dict[str, Tensor | None], lengths: list[int], statistics: Mapping[str, float]
) -> Terms:
    logprobs = columns["logprobs"]
    assert logprobs is not None
    taken = {name: column for name, column in columns.items() if column is not None and policy_loss.takes(name)}
    replies = {name: column.split(lengths) for name, column in taken.items()}
    parts: dict[str, list[Tensor]] = {}
    for number, own_logprobs in enumerate(logprobs.split(lengths)):
        # Copies, so that a loss which works in place spoils no other term.
        arguments: dict[str, Any] = {name: own[number].clone() for name, own in replies.items()}
        if "statistics" in policy_loss.inputs:
            arguments["statistics"] = dict(statistics)
        result = policy_loss({**statistics, **arguments})
        for name, values in _as_terms(result, own_logprobs, policy_loss.label).items():
            parts.setdefault(name, []).append(values)
    return {name: torch.cat(own) for name, own in parts.items()}


def _as_terms(result: Any, logprobs: Tensor, label: str) -> Terms:
    length = len(logprobs)
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not (isinstance(loss, Tensor) and loss.shape == (length,) and isinstance(metrics, dict)):
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{result!r:.80}"
        raise RunError(
            f"{label} must return a tensor with the loss of each of the reply's {length} tokens, "
            f"and optionally a dict of metrics; it returned {got}"
        )
    if logprobs.requires_grad and not loss.requires_grad:
        if loss.any():
            raise RunError(
                f"{label} returned a loss that does not depend on logprobs or entropy, so it has no gradient; compute "
                "it from one of them, without detach()"
            )
        loss = 0 * logprobs  # zeros leave a reply out, but the backward pass must still run
    logged = {str(name): torch.as_tensor(value, device=loss.device).reshape(-1) for name, value in metrics.items()}
    return logged | {"loss": loss}


def _value(clip: float | None, inputs: LossInputs) -> Terms:
    values, returns = inputs.outputs, inputs.require(lambda sample: sample.returns)
    error = worst = (values - returns).square()
    if clip:
        old = inputs.require(lambda sample: sample.values)
        worst = torch.maximum(error, (values.clamp(old - clip, old + clip) - returns).square())
    return {"loss": worst / 2, "clip_ratio": worst > error}


def _sft(inputs: LossInputs) -> Terms:
    return {"loss": -inputs.outputs, "entropy": inputs.entropy}


def _dpo(beta: float, inputs: LossInputs) -> Terms:
    """Each group is a chosen reply followed by a rejected one."""
    gains = inputs.outputs - inputs.require(lambda sample: sample.reference_logprobs)
    chosen, rejected = (beta * inputs.reply_sums(gains)).view(-1, 2).unbind(1)
    return {
        "loss": -functional.logsigmoid(chosen - rejected),
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "preference_accuracy": chosen - rejected > 1e-4,  # before the first update, rounding would decide a tie
        "entropy": inputs.entropy,
    }
