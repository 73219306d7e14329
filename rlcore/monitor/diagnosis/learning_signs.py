"""Signs that a sound run learns nothing, or the wrong thing. docs/troubleshooting.md lists their thresholds."""

import math
from statistics import median

from rlcore.config.schema import Recipe
from rlcore.monitor.diagnosis.fault_signs import is_lr_excessive, lower_lr, may_magnify_rounding
from rlcore.monitor.diagnosis.finding import Symptom
from rlcore.monitor.diagnosis.history import History, Series, has_risen

PATIENCE = 30  # steps: a healthy run with small batches can wander for 20 before its reward rises
_TREND_STEPS = 20
STAGNATION = ("flat_reward", "idle_critic", "entropy_collapse")


def _scale(history: History, recipe: Recipe) -> float:
    """The size of a good reward, by which changes of the reward are judged."""
    return max([abs(recipe.reward.pass_score), *map(abs, history.reward[-100:].values)]) or 1.0


def _stagnates(history: History, recipe: Recipe) -> bool:
    return _has_had_time(history.reward, recipe) and not history.reward_has_risen


def _has_had_time(series: Series, recipe: Recipe) -> bool:
    """Whether it should have improved by now: after `PATIENCE` steps, or at the end of a shorter run.

    Under a curriculum the tasks get harder, so it need not.
    """
    steps = max(PATIENCE // 2, min(PATIENCE, (recipe.train.steps or PATIENCE) - recipe.critic.warmup_steps))
    return len(series) >= steps and not recipe.data.curriculum.name


def _change(name: str, series: Series, count: int) -> str:
    first, last = series[:count], series[-count:]
    return f"{name} went from {first.mean:.3g} in {first.span} to {last.mean:.3g} in {last.span}."


def diverged(history: History, recipe: Recipe) -> Symptom | None:
    if recipe.is_supervised or history.step <= recipe.sft.steps:
        return _rise_of_loss(history, recipe, "actor/loss")
    if not recipe.algorithm.learns_from_rewards:
        return _rise_of_loss(history, recipe, "actor/teacher_kl")
    if len(history.reward) <= 5:
        return None
    evidence = _fall_of_reward(history, recipe) or _jump_of_entropy(history) or _halving(history, recipe, 5)
    return _damage(recipe, history.reward.steps[-5], evidence) if evidence else None


def diverged_before_the_guard(history: History, recipe: Recipe) -> Symptom | None:
    """The guard may end a run before `diverged` has its five steps. In every recorded step, the sync was sound."""
    for count in range(5, 1, -1):  # one low step may be chance
        if may_magnify_rounding(recipe) and (evidence := _halving(history, recipe, count)):
            return _damage(recipe, history.reward.steps[-count], evidence)
    return None


def _damage(recipe: Recipe, since: int, evidence: str) -> Symptom:
    advice = f"The updates damage the model; optim.lr={recipe.optim.lr:g} is probably too high."
    effects = ["no_signal", "cut_off", "length_growth", "gradient_spikes", "reward_swings", "policy_drift"]
    if may_magnify_rounding(recipe):
        effects.append("weight_sync")
    return Symptom(since, evidence, advice, lower_lr(recipe, 10), (*STAGNATION, *effects))


def _halving(history: History, recipe: Recipe, count: int) -> str | None:
    """At an excessive rate less proof is needed: the reward need not have had far to fall."""
    reward = history.reward
    if len(reward) <= count or not is_lr_excessive(recipe) or recipe.data.curriculum.name:
        return None
    start, recent = reward[:1], reward[-count:]
    if start.mean - max(recent.values) <= max(abs(start.mean) / 2, 0.05 * _scale(history, recipe)):
        return None
    return _fall(start, recent)


def _fall(level: Series, recent: Series) -> str:
    return f"rollout/reward fell from {level.mean:.3g} in {level.span} to {recent.mean:.3g} in {recent.span}."


def _rise_of_loss(history: History, recipe: Recipe, name: str) -> Symptom | None:
    loss = history[name]
    if len(loss) <= 5 or min((recent := loss[-5:]).values) <= 1.5 * loss.values[0] + 0.3:
        return None
    evidence = f"{name} rose from {loss.values[0]:.3g} to {recent.mean:.3g} in {recent.span}."
    advice = "The updates damage the model; the learning rate is probably too high."
    return Symptom(
        recent.steps[0], evidence, advice, lower_lr(recipe, 10, history.step), ("gradient_spikes", "flat_teacher_kl")
    )


def _fall_of_reward(history: History, recipe: Recipe) -> str | None:
    """Compares with earlier levels, and with the first two steps: far too high a rate ruins a model within those."""
    reward, scale = history.reward, _scale(history, recipe)
    recent, earlier, start = reward[-5:], reward[-105:-5], reward[:-5][:2]
    noise = reward[max(2, len(reward) - 40) :].noise_between_jumps
    levels = [(earlier[at : at + 5], 0.25 * scale) for at in range(0, len(earlier) - 4, 5)]
    for level, least in [(start, max(0.1 * scale, 0.5 * abs(start.mean))), *levels]:
        chance = 4 * max(noise, recent.noise) * math.sqrt(1 / 5 + 1 / len(level))
        if level.mean - max(recent.values) > max(least, chance) and not recipe.data.curriculum.name:
            return _fall(level, recent)
    return None


def _jump_of_entropy(history: History) -> str | None:
    """A jump upwards counts at any time. A fall to nearly 0 counts only at the start: learning causes that too."""
    entropy = history.in_rl("actor/entropy")
    if len(entropy) <= 5 or history.reward_has_risen:
        return None
    start, recent = entropy.values[0], entropy[-5:]
    if min(recent.values) > 1.5 * start + 0.3 or max([*entropy[3:8].values, *recent.values]) < 0.05 * start:
        return f"actor/entropy went from {start:.3g} to {recent.mean:.3g} in {recent.span}; the reward did not rise."
    return None


def no_signal(history: History, recipe: Recipe) -> Symptom | None:
    reward, constant = history["rollout/reward"], history["rollout/zero_advantage_ratio"]
    if not reward:
        return None
    never_differed = len(reward) >= 3 and len({*reward[:10].values, *reward[-10:].values}) == 1
    if never_differed and min(constant[-10:].values, default=1) == 1 and (constant or len(reward) >= 10):
        recent, evidence = reward, f"Every sample of {reward.span} has the reward {reward.values[0]:.4g}."
        advice = "The reward function may be constant; `rlcore check` tries it on right and wrong replies. Or the "
    elif (recent := constant.last(10)) and recent.mean >= 0.95 and not has_risen(reward):
        evidence = f"rollout/zero_advantage_ratio is {recent.mean:.0%} in {recent.span}, and the reward has not risen."
        advice = "A group of equal rewards gives no gradient. The "
    else:
        return None
    if reward[-10:].mean >= 0.9 * recipe.reward.pass_score > 0:
        advice += "tasks are too easy for this model: take harder ones."
    else:
        advice += "tasks are too hard for this model: take easier ones, more samples, or an SFT warm-up (sft.steps)."
    overrides = {
        "algorithm.group_size": 2 * recipe.algorithm.group_size,
        "rollout.temperature": 1.2 * recipe.rollout.temperature,
    }
    since = constant[-10:].onset(lambda share: share >= 0.95) if recent is not reward else reward.steps[0]
    return Symptom(since, evidence, advice, dict(overrides), (*STAGNATION, "reward_swings"))


def cut_off(history: History, recipe: Recipe) -> Symptom | None:
    """An untrained model rambles in its first steps, so only a lasting or a large share counts."""
    shares = history["rollout/no_eos_ratio"]
    if recipe.rollout.ignore_eos or not shares:
        return None
    if not recipe.algorithm.learns_from_rewards:
        return _no_endings(shares, recipe)
    lasting = max(8, min(16, recipe.train.steps or 16))  # a shorter run is judged at its end
    for count, least in [(2, 0.5), (4, 0.25), (lasting, 0.05)]:
        if (recent := shares.last(count)) and min(recent[: count // 2].mean, recent[count // 2 :].mean) > least:
            break
    else:
        return None
    is_most = recent.mean > 0.5
    limit = recipe.rollout.max_new_tokens
    evidence = f"rollout/no_eos_ratio is {recent.mean:.0%} in {recent.span}, at rollout.max_new_tokens={limit}."
    advice = "Those replies are scored unfinished. Raise the limit, or leave out the tasks that need so many tokens."
    if history["rollout/turns"][-1:].values > [1]:
        advice += " workflow.max_turns and workflow.max_tokens also end an episode."
    overrides: dict[str, object] = {"rollout.max_new_tokens": max(limit * (4 if is_most else 2), 16)}
    since = recent.onset(lambda share: share > 0.05)
    return Symptom(since, evidence, advice, overrides, (*STAGNATION, "no_signal") if is_most else ())


def _no_endings(shares: Series, recipe: Recipe) -> Symptom | None:
    """A teacher judges each token, so a reply that is cut off is as useful as any. But some replies must end."""
    if not (recent := shares.last(8)) or min(recent.values) < 0.9:
        return None
    limit = recipe.rollout.max_new_tokens
    evidence = f"rollout/no_eos_ratio is {recent.mean:.0%} in {recent.span}, at rollout.max_new_tokens={limit}."
    advice = "The student learns only how the teacher begins a reply, and not how it ends one."
    return Symptom(recent.steps[0], evidence, advice, {"rollout.max_new_tokens": max(4 * limit, 16)})


def entropy_collapse(history: History, recipe: Recipe) -> Symptom | None:
    entropy = history.in_rl("actor/entropy")
    recent = entropy.last(10)
    if not _stagnates(history, recipe) or not recent or recent.mean >= (low := 0.2 * entropy[:2].mean):
        return None
    evidence = f"{_change('actor/entropy', entropy, 2)} The reward did not rise."
    advice = "The model has settled on its replies before it found good ones."
    overrides = lower_lr(recipe, 3) | {"algorithm.entropy_coef": 2 * recipe.algorithm.entropy_coef or 0.01}
    since = entropy[-100:].onset(lambda value: value < low)
    return Symptom(since, evidence, advice, overrides, ("flat_reward", "no_signal"))


def idle_critic(history: History, recipe: Recipe) -> Symptom | None:
    recent = history["critic/explained_variance"].last(10)
    if not recent or not _stagnates(history, recipe) or median(recent.values) > 0.05:
        return None
    evidence = (
        f"critic/explained_variance is {median(recent.values):.2g} in {recent.span}, and the reward has not risen."
    )
    advice = (
        "Without a baseline, the advantages are mostly noise. Warm up the critic first, or use grpo, which needs no "
        "critic."
    )
    is_overshooting = median(recent.values) < -0.5
    overrides: dict[str, object] = {"critic.optim.lr": recipe.critic.optim.lr * (0.2 if is_overshooting else 5) or 1e-5}
    if not recipe.critic.warmup_steps:
        overrides["critic.warmup_steps"] = min(20, (recipe.train.steps or PATIENCE) // 4)
    return Symptom(recent.steps[0], evidence, advice, overrides, ("flat_reward",))


def flat_reward(history: History, recipe: Recipe) -> Symptom | None:
    if not _stagnates(history, recipe):
        return None
    reward = history.reward
    advice = (
        "First check that the model sometimes succeeds: run `rlcore eval` with eval.preset=standard and "
        "eval.passes=8. Then try a larger batch and another learning rate. If neither helps, add an SFT warm-up "
        "(sft.steps)."
    )
    evidence = _change("rollout/reward", reward, min(len(reward) // 3, 50))
    return Symptom(reward.steps[0], evidence, advice, _larger_steps(recipe))


def _larger_steps(recipe: Recipe) -> dict[str, object]:
    overrides = {"train.prompts_per_step": 2 * recipe.train.prompts_per_step, "optim.lr": 3 * recipe.optim.lr or 1e-6}
    if recipe.optim.lr > 1e-5 * (10 if recipe.model.lora.rank else 1):
        del overrides["optim.lr"]
    return dict(overrides)


def same_teacher(history: History, recipe: Recipe) -> Symptom | None:
    """Only the first step tells: Adam magnifies even a gradient of rounding errors, and so makes the two differ."""
    first = history["actor/teacher_kl"][:1]
    if recipe.algorithm.learns_from_rewards or not first or abs(first.mean) > 1e-5:
        return None
    evidence = f"actor/teacher_kl is {first.mean:.2g} in {first.span}."
    advice = "There is nothing to learn. Check that teacher.path does not name the model that the student starts from."
    return Symptom(first.steps[0], evidence, advice, {}, ("diverged", "flat_teacher_kl", "gradient_spikes"))


def flat_teacher_kl(history: History, recipe: Recipe) -> Symptom | None:
    """Beside a reward, the KL may well rise."""
    kl = history["actor/teacher_kl"]
    if recipe.algorithm.learns_from_rewards or not _has_had_time(kl, recipe) or history.teacher_kl_has_fallen:
        return None
    advice = (
        "Try a larger batch and another learning rate. If the student writes very unlike the teacher, warm it up on "
        "the teacher's replies (sft.steps)."
    )
    evidence = _change("actor/teacher_kl", kl, min(len(kl) // 3, 50))
    return Symptom(kl.steps[0], evidence, advice, _larger_steps(recipe))


def reward_swings(history: History, recipe: Recipe) -> Symptom | None:
    recent = history.in_rl("actor/task_reward").last(_TREND_STEPS)
    if not recent or recent.noise <= 0.25 * _scale(history, recipe):
        return None
    evidence = f"actor/task_reward swings by {recent.noise:.2g} around {recent.mean:.2g} in {recent.span}."
    advice = "The batch is too small: a step's reward depends more on its prompts than on what the model has learned."
    return Symptom(recent.steps[0], evidence, advice, {"train.prompts_per_step": 4 * recipe.train.prompts_per_step})


def overfitting(history: History, recipe: Recipe) -> Symptom | None:
    is_loss = recipe.eval.metric == "loss"
    sign, metric = (-1, "loss") if is_loss else (1, "reward")
    has_rewards = recipe.algorithm.learns_from_rewards
    trained = history.reward if has_rewards else history["actor/loss" if recipe.is_supervised else "actor/teacher_kl"]
    for name in recipe.eval.sets:
        held_out = history[f"eval/{name}/{metric}"][-100:]
        if len(held_out) < 2:
            continue
        step, best = max(zip(held_out.steps, held_out.values, strict=True), key=lambda pair: sign * pair[1])
        now, high = held_out.values[-1], history[f"eval/{name}/reward_high"][-1:].values
        chance = (
            0.05 * abs(best)
            if is_loss
            else max([0.05 * _scale(history, recipe), *(1.5 * (each - now) for each in high)])
        )
        if sign * (best - now) <= chance:
            continue
        since = trained[sum(each <= step for each in trained.steps) :]
        if has_risen(since if has_rewards else since.negated):
            evidence = (
                f"eval/{name}/{metric} went from {best:.3g} at step {step} to {now:.3g} at step {held_out.steps[-1]}, "
                "while training got better."
            )
            advice = (
                "The model memorises the training rows, or exploits a gap in the reward. Read its samples, and add "
                "data."
            )
            if recipe.algorithm.name == "distill":
                advice = "The teacher may be no better at this set, or the training prompts too unlike it."
            overrides: dict[str, object] = (
                {"checkpoint.best": f"eval/{name}/{metric}"} if recipe.checkpoint.enabled else {}
            )
            if not recipe.is_supervised:
                overrides["algorithm.kl_coef"] = 2 * recipe.algorithm.kl_coef or 0.01
            return Symptom(step + 1, evidence, advice, overrides)
    return None


def length_growth(history: History, recipe: Recipe) -> Symptom | None:
    """It watches the replies alone, because the prompts in `rollout/seq_len` would dilute the growth."""
    lengths = history.in_rl("rollout/response_len")[-60:]
    if len(lengths) < _TREND_STEPS:
        return None
    third = len(lengths) // 3
    first, middle, last = lengths[:third].mean, lengths[third:-third].mean, lengths[-third:].mean
    if not (last > 1.1 * middle and middle > 1.1 * first and last > 1.5 * first and has_risen(lengths)):
        return None
    limit = recipe.rollout.max_new_tokens
    evidence = f"{_change('rollout/response_len', lengths, third)} rollout.max_new_tokens is {limit}."
    advice = "Longer reasoning may be what you want. Watch rollout/no_eos_ratio, and penalise length if it rises."
    can_penalise = not recipe.algorithm.overlong_penalty and limit >= 5
    overrides = {"algorithm.overlong_penalty": 1} if can_penalise else {"rollout.max_new_tokens": 2 * limit}
    return Symptom(lengths.steps[0], evidence, advice, dict(overrides))
