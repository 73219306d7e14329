"""What the doctor reports."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple


class Symptom(NamedTuple):
    """What a sign returns while it holds."""

    since: int
    evidence: str
    advice: str
    overrides: dict[str, object]
    explains: tuple[str, ...] = ()  # the signs that would follow from this one


@dataclass(frozen=True)
class Finding:
    """A warning sign that the doctor has found in a run's metrics."""

    sign: str
    """The sign's short name, such as `cut_off`."""
    title: str
    """The sign in plain words."""
    since: int
    """The step at which it began."""
    evidence: str
    """The metrics that show it."""
    advice: str
    """What it means, and what to do."""
    overrides: tuple[str, ...]
    """The settings to try, each as `key=value`."""
    until: int | None = None
    """The last step at which the sign showed; None if it still does."""
    follows_from: str | None = None
    """The name of another sign that is the likely cause of this one."""

    @property
    def heading(self) -> str:
        if self.until is None:
            return f"{self.title}, since step {self.since}"
        steps = f"at step {self.since}" if self.until == self.since else f"from step {self.since} to {self.until}"
        return f"{self.title}, {steps}"

    @property
    def details(self) -> list[str]:
        to_try = [f"Try: {shlex.join(self.overrides)}"] if self.overrides else []
        return [*self.evidence.splitlines(), self.advice, *to_try]


@dataclass(frozen=True)
class Failure:
    """The error that has ended a run, as run.json keeps it."""

    step: int
    sign: str
    message: str
