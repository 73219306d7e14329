"""Checking every sign after each step, and telling causes from what follows from them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rlcore.config.combinations import check_combinations
from rlcore.config.keys import as_typed
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.monitor.diagnosis import fault_signs, learning_signs
from rlcore.monitor.diagnosis.fault_signs import slowest_phase
from rlcore.monitor.diagnosis.finding import Failure, Finding, Symptom
from rlcore.monitor.diagnosis.history import History, Row

# The likelier causes come first.
_TITLES: dict[Callable[[History, Recipe], Symptom | None], str] = {
    fault_signs.weight_sync: "The engine and the trainer disagree",
    fault_signs.reward_failures: "The reward fails",
    fault_signs.gradient_not_finite: "The gradient is not finite",
    learning_signs.same_teacher: "The teacher is no different from the student",
    learning_signs.diverged: "The model has got worse",
    learning_signs.entropy_collapse: "The entropy has collapsed",
    learning_signs.no_signal: "The rewards give nothing to learn from",
    learning_signs.cut_off: "Replies are cut off",
    learning_signs.overfitting: "Held-out results fall while training improves",
    fault_signs.policy_drift: "The policy moves too far within a step",
    fault_signs.stale_samples: "The samples no longer fit the policy",
    learning_signs.idle_critic: "The critic explains nothing",
    learning_signs.reward_swings: "The reward swings",
    learning_signs.flat_reward: "The reward does not rise",
    learning_signs.flat_teacher_kl: "The student does not approach the teacher",
    fault_signs.gradient_spikes: "The gradient spikes",
    learning_signs.length_growth: "Replies keep growing",
}
# Under distillation, a workflow's rewards are only logged, and replies rightly grow to the teacher's length.
_ONLY_WITH_REWARDS = (
    learning_signs.entropy_collapse,
    learning_signs.no_signal,
    learning_signs.reward_swings,
    learning_signs.flat_reward,
    learning_signs.length_growth,
)
SIGNS = {"error": "The run has ended with an error"} | {check.__name__: title for check, title in _TITLES.items()}
# The signs that something is broken, whatever the model and the sizes. Each can also end a run.
FAULTS = {
    "weight_sync": fault_signs.out_of_sync,
    "reward_failures": fault_signs.failing_reward,
    "gradient_not_finite": fault_signs.broken_gradient,
}


@dataclass
class _Seen:
    symptom: Symptom  # as it first was
    last: int


@dataclass
class Watch:
    recipe: Recipe
    _history: History = field(default_factory=History)
    _seen: dict[str, _Seen] = field(default_factory=dict)

    def add(self, step: int, row: Row) -> list[Finding]:
        """Returns the signs that hold for the first time."""
        self._history.add(step, row)
        new = []
        for check in _TITLES:
            if check in _ONLY_WITH_REWARDS and not self.recipe.algorithm.learns_from_rewards:
                continue
            if symptom := check(self._history, self.recipe):
                sign = check.__name__
                if sign not in self._seen:
                    new.append(self._finding(sign, SIGNS[sign], symptom))
                self._seen.setdefault(sign, _Seen(symptom, step)).last = step
        return new

    def end_with(self, failure: Failure) -> None:
        sign = failure.sign if failure.sign in FAULTS else "error"
        since = self._seen[sign].symptom.since if sign in self._seen else failure.step
        advice = "Once that is fixed, the same command continues from the newest checkpoint."
        symptom = Symptom(since, failure.message, advice, {})
        if sign in FAULTS:
            symptom = FAULTS[sign](self.recipe, since, f"The run has ended: {failure.message}")
        last = max(failure.step, self._history.step)
        self._seen[sign] = _Seen(symptom, last)
        if sign == "weight_sync" and (cause := learning_signs.diverged_before_the_guard(self._history, self.recipe)):
            self._seen.setdefault("diverged", _Seen(cause, last)).last = last

    def findings(self) -> list[Finding]:
        """The likeliest cause first; last, what follows from another."""
        findings = []
        for sign in (sign for sign in SIGNS if sign in self._seen):
            symptom, last = self._seen[sign].symptom, self._seen[sign].last
            until = last if last < self._history.step else None
            has_improved = sign == "flat_teacher_kl" or (
                sign in learning_signs.STAGNATION and self._history.reward_has_risen
            )
            if until is not None and has_improved:
                continue  # the run only needed longer
            findings.append(
                replace(self._finding(sign, SIGNS[sign], symptom), until=until, follows_from=self._cause_of(sign))
            )
        # What damages the model stays the cause after its sign has passed.
        causes = {each.follows_from for each in findings}
        return sorted(
            findings, key=lambda each: (bool(each.follows_from), each.until is not None and each.sign not in causes)
        )

    def bottleneck(self) -> Finding | None:
        if not (found := slowest_phase(self._history, self.recipe)):
            return None
        return self._finding(f"time/{found[0]}", f"The {found[0].replace('_', ' ')} takes the most time", found[1])

    def _finding(self, sign: str, title: str, symptom: Symptom) -> Finding:
        """Without the overrides that would contradict the rest of the recipe."""
        recipe, overrides = self.recipe, []
        for key, value in symptom.overrides.items():
            changed = recipe.with_values({key: value})
            with suppress(UserError):
                check_combinations(changed)
                recipe = changed
                overrides.append(f"{key}={f'{value:.3g}' if isinstance(value, float) else as_typed(value)}")
        return Finding(sign, title, symptom.since, symptom.evidence, symptom.advice, tuple(overrides))

    def _cause_of(self, sign: str) -> str | None:
        """Another sign that explains this one, and that held at the same time."""
        began, ended = self._seen[sign].symptom.since, self._seen[sign].last
        for other in (other for other in SIGNS if other in self._seen):
            cause = self._seen[other]
            lasted = cause.last > cause.symptom.since or cause.last >= self._history.step
            if sign in cause.symptom.explains and lasted and cause.symptom.since <= ended and cause.last >= began:
                is_mutual = other in self._seen[sign].symptom.explains
                if not is_mutual or (cause.symptom.since, other) < (began, sign):
                    return other
        return None
