"""A step's samples as the Samples tab words them: a line for each group, and a card for each sample."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from rlcore.chat.marked_text import Piece, origin_of
from rlcore.monitor.loggers import SampleRecord
from rlcore.run.folder import checked_format
from rlcore.run.log import read_samples

_FAILURES = {
    "error": "Failed with an error",
    "timeout": "Failed: out of time",
    "limit": "Failed: a limit ended it before it was scored",
    "unavailable": "Failed: a service was unavailable",
    "unknown": "Failed",
}
_ENDINGS = {"length": "cut off at a limit", "abort": "ended before its first turn"}


class Row(TypedDict):
    """`sample_view.js` draws these."""

    kind: Literal["plain", "branch", "context", "trained", "untrained"]
    label: str
    text: str


class Card(TypedDict):
    kind: Literal["prompt", "sample", "failed"]
    title: str
    facts: list[str]
    rows: list[Row]


@dataclass(frozen=True)
class SampledStep:
    groups: dict[int, list[SampleRecord]]
    damage: str | None


def read_step(run: Path, step: int) -> SampledStep:
    lines, groups = read_samples(run, step), defaultdict(list)
    # Formats 1 and 2 name no failure. There, a failed sample is one without a reward in a step that has rewards.
    hides_failures = checked_format(run, str(run)) < 3 and any(sample["reward"] is not None for sample in lines.rows)
    for sample in lines.rows:
        if hides_failures and sample["reward"] is None:
            sample.setdefault("failure", "unknown")
        groups[sample["group"]].append(sample)
    return SampledStep(dict(groups), lines.damage)


def outcome_of(group: list[SampleRecord]) -> str:
    """The reward of a failed sample is only the floor, so it is never among the scores."""
    scores = [score for sample in group if (score := _score(sample)) is not None]
    failed = sum(bool(sample.get("failure")) for sample in group)
    lacking = f"{failed} of {len(group)} failed" if failed else ""
    if not scores:
        return lacking or _count(len(group), "sample")
    low, high = _number(min(scores)), _number(max(scores))
    if len(scores) == len(group):
        return f"every reward is {low}" if len(set(scores)) == 1 else f"rewards from {low} to {high}"
    scored = f"scored {low}" if len(set(scores)) == 1 else f"scored {low} to {high}"
    return f"{lacking}, {len(scores)} {scored}" if failed else f"{len(scores)} of {len(group)} {scored}"


def cards_of(group: list[SampleRecord]) -> list[Card]:
    """The prompt, then the samples: the best first, and those that failed last."""
    first = group[0]
    facts = [
        "as the model got it",
        *_size(first["prompt_tokens"]),
        *([f"set {first['set']}"] if "set" in first else []),
    ]
    prompt = Card(kind="prompt", title="Prompt", facts=facts, rows=[Row(kind="plain", label="", text=first["prompt"])])
    ranked = sorted(enumerate(group, 1), key=lambda each: (bool(each[1].get("failure")), -(_score(each[1]) or 0)))
    return [prompt, *(_card(number, sample) for number, sample in ranked)]


def _score(sample: SampleRecord) -> float | None:
    return None if sample.get("failure") else sample["reward"]


def _card(number: int, sample: SampleRecord) -> Card:
    reward, failure, facts = sample["reward"], sample.get("failure"), [f"sample {number}"]
    is_left_out = failure in ("unavailable", "unknown")
    if failure:
        title = _FAILURES.get(failure, "Failed")
        if is_left_out:
            facts.append("left out of training")
        elif reward is not None:
            facts.append(f"no score; it counts as the floor, {_number(reward)}")
    else:
        title = f"Sample {number}" if reward is None else f"Reward {_number(reward)}"
        facts = [] if reward is None else facts
    if "branches" in sample:
        rows = _episode_rows(sample, is_left_out=is_left_out)
        facts += _shape(sample, is_left_out=is_left_out)
    else:
        rows = [Row(kind="plain", label="", text=sample["response"])]
        facts += _size(sample["response_tokens"])
        facts += ["this run did not record the text of each turn"] if sample["has_observations"] else []
    facts += [_ENDINGS[ending]] if (ending := sample["finish_reason"]) in _ENDINGS else []
    return Card(kind="failed" if failure else "sample", title=title, facts=facts, rows=rows)


def _shape(sample: SampleRecord, *, is_left_out: bool) -> list[str]:
    branches = sample["branches"]
    own = [piece for branch in branches for piece in branch["pieces"] if piece["turn"] is not None]
    turns = _count(len({piece["turn"] for piece in own}), "turn")
    trained = 0 if is_left_out else sum(piece["tokens"] for piece in own)
    return [
        f"{turns} in {len(branches)} branches" if len(branches) > 1 else turns,
        f"{trained:,} of {_count(sample['response_tokens'], 'token')} trained",
    ]


def _episode_rows(sample: SampleRecord, *, is_left_out: bool) -> list[Row]:
    branches, turn_rewards, rows = sample["branches"], sample.get("turn_rewards", []), []

    def row_of(piece: Piece) -> Row:
        size = _count(piece["tokens"], "token")
        if (turn := piece["turn"]) is None:
            return Row(kind="context", label=f"Context\n{size}", text=piece["text"])
        kind: Literal["trained", "untrained"] = "untrained" if is_left_out else "trained"
        reward = f"\nreward {_number(turn_rewards[turn])}" if turn < len(turn_rewards) else ""
        return Row(kind=kind, label=f"Turn {turn}, {'not ' * is_left_out}trained\n{size}{reward}", text=piece["text"])

    for number, branch in enumerate(branches, 1):
        if (origin := origin_of(branches, number, sample["prompt_tokens"])) or len(branches) > 1:
            rows.append(Row(kind="branch", label=f"Branch {number}", text=origin or "follows the prompt"))
        rows += map(row_of, branch["pieces"])
    return rows


def _size(tokens: int) -> list[str]:
    return [_count(tokens, "token")] if tokens else []


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _number(value: float) -> str:
    return f"{value:.4g}"
