"""Signs that a part of the run is broken or slow, or that its numbers are unsound."""

import math
from statistics import median

from rlcore.config.schema import Recipe
from rlcore.config.schema.learning import STALE_WEIGHT_CAP
from rlcore.monitor.diagnosis.finding import Symptom
from rlcore.monitor.diagnosis.history import History, Series

_LARGE_SHARE = 0.05
_NO_LEARNING = (
    "diverged",
    "no_signal",
    "flat_reward",
    "entropy_collapse",
    "idle_critic",
    "reward_swings",
    "flat_teacher_kl",
)
_PHASES = ("rollout", "reward", "update", "weight_sync", "store")
_TIMED_STEPS = 50


def _usual_lr(recipe: Recipe) -> float:
    """The highest learning rate that pretrained models commonly take."""
    return 2e-4 if recipe.model.lora.rank else 2e-5


def is_lr_excessive(recipe: Recipe) -> bool:
    return recipe.optim.lr > 10 * _usual_lr(recipe)


def may_magnify_rounding(recipe: Recipe) -> bool:
    """In a model that its updates have damaged, bf16's rounding alone sets engine and trainer far apart."""
    return recipe.model.dtype != "float32" and is_lr_excessive(recipe)


def lower_lr(recipe: Recipe, factor: float, step: float = math.inf) -> dict[str, object]:
    """The override that lowers the learning rate in force at `step`, at least to one that models usually take."""
    key, rate = ("sft.lr", recipe.sft.lr) if 0 < step <= recipe.sft.steps else ("optim.lr", recipe.optim.lr)
    return {key: min(rate / factor, _usual_lr(recipe))}


def out_of_sync(recipe: Recipe, since: int, evidence: str) -> Symptom:
    advice = (
        "The engine does not sample from the weights that are trained. `rlcore verify MODEL` with the run's layout "
        "and engine shows which side is wrong."
    )
    suspects = {
        "rollout.max_logprob_gap": (recipe.rollout.max_logprob_gap, None),
        "model.dtype": (recipe.model.dtype == "bfloat16", "float32"),
        "rollout.engine": (recipe.rollout.engine == "vllm" and recipe.rollout.tp == 1, "builtin"),
    }
    overrides: dict[str, object] = {key: value for key, (is_suspect, value) in suspects.items() if is_suspect}
    explains = (*_NO_LEARNING, "stale_samples", "cut_off", "gradient_spikes")
    if since > recipe.sft.steps + recipe.critic.warmup_steps + 1 and may_magnify_rounding(recipe):
        advice += f" Or optim.lr={recipe.optim.lr:g} has damaged the model, which magnifies bf16's rounding."
        overrides = lower_lr(recipe, 10) | overrides
    return Symptom(since, evidence, advice, overrides or {"train.deterministic": True}, explains)


def weight_sync(history: History, recipe: Recipe) -> Symptom | None:
    error = history["actor/logprob_error"]
    if recipe.reads_store or not error:  # other weights may have drawn a store's groups
        return None
    limit, recent = 1.001, error.last(1)
    if recipe.model.dtype != "float32":  # rounding differs from model to model, so the first step sets the limit
        limit, recent = 1 + min(max(3 * (error.values[0] - 1), 0.05), 0.25), error.last(5)
    if not recent or min(recent.values) <= limit:
        return None
    evidence = f"actor/logprob_error is {median(recent.values):.4g} in {recent.span}, and should be under {limit:.4g}."
    return out_of_sync(recipe, recent.steps[0], evidence)


def failing_reward(recipe: Recipe, since: int, evidence: str) -> Symptom:
    if not recipe.is_supervised and not recipe.algorithm.learns_from_rewards and not evidence.startswith("eval/"):
        advice = (
            "A failed episode is trained on as far as it got. If a service was unavailable, it is left out instead. "
            "The run's output has the first traceback, and `rlcore check` plays an episode."
        )
        return Symptom(since, evidence, advice, {}, _NO_LEARNING)
    advice = (
        "A sample whose reward fails counts as wrong, even if it is right. If a service was unavailable, it is left "
        "out instead. The run's output has the first traceback, and `rlcore check` tries the reward on the data. A "
        "longer timeout and retries help only a slow or remote reward."
    )
    reward = recipe.reward
    overrides: dict[str, object] = {"reward.timeout": min(4 * reward.timeout, 3600), "reward.retries": 3}
    return Symptom(since, evidence, advice, overrides if reward.name or reward.parts else {}, _NO_LEARNING)


def reward_failures(history: History, recipe: Recipe) -> Symptom | None:
    names = [name for name in history.row if name.endswith("/reward_failures") and name.count("/") <= 2]
    for name in (name for name in names if history.row[name]):
        return failing_reward(recipe, history.step, f"{name} is {history.row[name]:g} at step {history.step}.")
    return None


def broken_gradient(recipe: Recipe, since: int, evidence: str) -> Symptom:
    advice = (
        "Such an update is skipped. The usual causes are too high a learning rate, and a bug in a loss of your own."
    )
    return Symptom(since, evidence, advice, lower_lr(recipe, 10, since), (*_NO_LEARNING, "gradient_spikes"))


def gradient_not_finite(history: History, recipe: Recipe) -> Symptom | None:
    for name in ("actor/grad_norm", "critic/grad_norm"):
        if name in history.row and history[name].steps[-1:] != [history.step]:
            found = broken_gradient(recipe, history.step, f"{name} is not finite at step {history.step}.")
            lower = {"critic.optim.lr": recipe.critic.optim.lr / 10} if name.startswith("critic") else found.overrides
            return found._replace(overrides=dict(lower))
    return None


def gradient_spikes(history: History, recipe: Recipe) -> Symptom | None:
    """A step whose groups are all constant has no gradient, and says nothing about the usual size."""
    norms = history["actor/grad_norm"] if recipe.is_supervised else history.in_rl("actor/grad_norm")
    earlier = [norm for norm in norms[-41:-1].values if norm > 0]
    if len(earlier) < 8 or norms.steps[-1] != history.step:
        return None
    norm, usual = norms.values[-1], median(earlier)
    if norm <= 10 * usual:
        return None
    evidence = f"actor/grad_norm is {norm:.3g} at step {history.step}, {norm / usual:.0f} times its recent median."
    advice = "One batch can undo much training. Look at that step's samples for an extreme reward or reply."
    return Symptom(
        history.step, evidence, advice, lower_lr(recipe, 2) if recipe.optim.clip_grad else {"optim.clip_grad": 1}
    )


def _large_share(shares: Series) -> Series | None:
    recent = shares.last(5)
    if not recent or median(recent.values) <= _LARGE_SHARE:
        return None
    return recent[recent.steps.index(recent.onset(lambda share: share > _LARGE_SHARE)) :]


def policy_drift(history: History, recipe: Recipe) -> Symptom | None:
    if not (recent := _large_share(history["actor/importance_weight/outside"])):
        return None
    evidence = f"actor/importance_weight/outside is {recent.mean:.1%} in {recent.span}."
    train = recipe.train
    if train.minibatches * train.update_epochs == 1:
        advice = (
            "This run has one update per step, so two forward passes with the same weights disagree. That can happen "
            "when rounding sends tokens to other experts."
        )
        return Symptom(recent.steps[0], evidence, advice, {"train.deterministic": True})
    key = "update_epochs" if train.update_epochs > 1 else "minibatches"
    advice = (
        "For that share of tokens, the probability more than doubled or halved within one step. Take fewer updates "
        "per step."
    )
    return Symptom(recent.steps[0], evidence, advice, {f"train.{key}": getattr(train, key) // 2})


def stale_samples(history: History, recipe: Recipe) -> Symptom | None:
    if not (recent := _large_share(history["actor/behave_imp_weight/outside"])):
        return None
    evidence = f"actor/behave_imp_weight/outside is {recent.mean:.1%} in {recent.span}."
    if oldest := max(history["buffer/max_staleness"][-5:].values, default=0):
        evidence += f" buffer/max_staleness is {oldest:g}."
    overrides: dict[str, object] = {}
    if not recipe.algorithm.behave_imp_weight_cap:
        overrides["algorithm.behave_imp_weight_cap"] = STALE_WEIGHT_CAP
    if recipe.algorithm.behave_imp_weight_mode == "none":
        overrides["algorithm.behave_imp_weight_mode"] = "drop"
    if recipe.rollout.max_staleness > 1:
        overrides["rollout.max_staleness"] = recipe.rollout.max_staleness // 2
    advice = "For that share of tokens, the probability has more than doubled or halved since they were sampled."
    return Symptom(recent.steps[0], evidence, advice, overrides or lower_lr(recipe, 2))


def slowest_phase(history: History, recipe: Recipe) -> tuple[str, Symptom] | None:
    """The phase that takes most of a step, with a remedy."""
    steps = history["time/step"]
    if len(steps) > 1:  # the first also compiles and allocates
        steps = steps[1:][-_TIMED_STEPS:]
    if not steps or steps.mean <= 0:
        return None
    shares = {}
    for phase in _PHASES:
        own = history[f"time/{phase}"][-_TIMED_STEPS:]
        seconds = sum(value for step, value in zip(own.steps, own.values, strict=True) if step >= steps.steps[0])
        shares[phase] = seconds / sum(steps.values)
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    parts = ", ".join(f"time/{phase} {shares[phase]:.0%}" for phase in ranked if shares[phase] >= 0.005)
    evidence = f"A step takes {steps.mean:.3g} s in {steps.span}: {parts}."
    return (ranked[0], Symptom(steps.steps[0], evidence, *_remedy(ranked[0], recipe))) if parts else None


def _remedy(phase: str, recipe: Recipe) -> tuple[str, dict[str, object]]:
    rollout = recipe.rollout
    if phase == "reward" and recipe.reward.model.path:
        return "A reward model can have devices of its own.", {"reward.model.placement": "separate"}
    if phase == "reward":
        return "More calls of the reward can run at once.", {
            "reward.concurrency": min(4 * recipe.reward.concurrency, 512)
        }
    if phase == "weight_sync":
        return "Larger buckets take fewer messages.", {"rollout.sync_bucket_mib": 4 * rollout.sync_bucket_mib}
    if phase == "store":
        return (
            "The run waits for its store: use one that is faster to reach. With run.mode=train, start more explorers.",
            {},
        )
    if phase == "rollout" and rollout.engine == "builtin":
        return "On GPUs, vLLM is the faster engine.", {"rollout.engine": "vllm"}
    if phase == "rollout" and not rollout.max_staleness:
        return "Generation can overlap training.", {"rollout.placement": "separate", "rollout.max_staleness": 2}
    if phase == "rollout":
        return "The engines need more devices.", {"rollout.replicas": 2 * (rollout.replicas or 1)}
    # A run's recipe holds its size as a number, which a new run would take as stated.
    sized_anew: dict[str, object] = {"train.max_tokens_per_microbatch": None}
    if recipe.train.recomputation == "full":  # selective recompute takes too little time to be worth a word
        advice = (
            "If the memory allows it, use selective recompute, which keeps the activations that are costly to compute."
        )
        return advice, {"train.recompute": "selective"} | sized_anew
    advice = (
        "If you have set the size of a micro-batch, unset it, so that rlcore takes the largest that fits. `rlcore "
        "plan` compares layouts."
    )
    return advice, sized_anew
