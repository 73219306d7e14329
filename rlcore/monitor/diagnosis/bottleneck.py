"""The phase that takes most of a step."""

from rlcore.config.schema import Recipe
from rlcore.monitor.diagnosis.finding import Symptom
from rlcore.monitor.diagnosis.history import History

_PHASES = ("rollout", "reward", "update", "weight_sync", "store")
_STEPS = 50


def slowest_phase(history: History, recipe: Recipe) -> tuple[str, Symptom] | None:
    steps = history["time/step"]
    steps = steps[len(steps) > 1 :][-_STEPS:]  # the first also compiles and allocates
    if not steps or steps.mean <= 0:
        return None
    shares = {}
    for phase in _PHASES:
        own = history[f"time/{phase}"][-_STEPS:]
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
        return "More calls can run at once.", {"reward.concurrency": min(4 * recipe.reward.concurrency, 512)}
    if phase == "weight_sync":
        return "Larger buckets take fewer messages.", {"rollout.sync_bucket_mib": 4 * rollout.sync_bucket_mib}
    if phase == "store":
        return "The run waits for its store: use a nearer one, or for run.mode=train more explorers.", {}
    if phase == "rollout" and rollout.engine == "builtin":
        return "On GPUs, vLLM is the faster engine.", {"rollout.engine": "vllm"}
    if phase == "rollout" and not rollout.max_staleness:
        return "Generation can overlap training.", {"rollout.placement": "separate", "rollout.max_staleness": 2}
    if phase == "rollout":
        return "The engines need more devices.", {"rollout.replicas": 2 * (rollout.replicas or 1)}
    if recipe.train.recompute:
        return "If the memory allows it, keep the activations.", {"train.recompute": False}
    advice = "On GPUs, larger micro-batches are faster if they fit; `rlcore plan` compares layouts."
    return advice, {"train.max_tokens_per_microbatch": 2 * recipe.train.max_tokens_per_microbatch}
