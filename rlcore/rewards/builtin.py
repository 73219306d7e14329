"""The built-in rewards, and the forms in which a prompt may ask for the final answer.

For each reward, a list of answers means that any of them is right.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlcore.rewards.answers import is_right

_TAG = re.compile(r"</?(?:think|answer)>")
_HASHES = re.compile(r"#### (-?[\d.,]+)")


class Form(NamedTuple):
    holds: Callable[[str], bool]  # whether a reply has this form
    example: str  # with %s for the result


def has_tags(response: str) -> bool:
    """A think block, then an answer block, and nothing else but white space."""
    if _TAG.findall(response) != ["<think>", "</think>", "<answer>", "</answer>"]:
        return False
    before, _, between, answer, after = _TAG.split(response)
    return bool(answer.strip()) and not (before + between + after).strip()


def hashed_number(response: str) -> str | None:
    """As verl reads GSM8K: the last `#### 1,234` in the last 300 characters, without its commas."""
    numbers = _HASHES.findall(response[-300:])
    return numbers[-1].replace(",", "") if numbers else None


FORMS = {
    "hashes": Form(lambda response: hashed_number(response) is not None, "#### %s"),
    "boxed": Form(lambda response: re.search(r"\\boxed\s*\{\s*[^}\s]", response) is not None, r"\boxed{%s}"),
    "tags": Form(has_tags, "<think>Let me see.</think>\n<answer>%s</answer>"),
}


def exact(response: str, answer: Any) -> float:
    """1 if the response equals the answer, ignoring white space at the ends of both; else 0."""
    return float(response.strip() in _answers(answer))


def accuracy(response: str, answer: Any) -> float:
    """1 if the response's final result equals the answer; else 0.

    They are compared mathematically, except that words and dates are compared as text.
    """
    return float(is_right(response, _answers(answer)))


def partial_accuracy(response: str, answer: Any) -> float:
    """1 if the response's final result is right, or a number within 10% of the answer; else 0."""
    return float(is_right(response, _answers(answer), or_near=True))


def gsm8k_strict(response: str, answer: Any) -> float:
    """1 if the response's last 300 characters have a result such as `#### 1,234` that matches the answer; else 0."""
    # A column of floats holds 18 as 18.0.
    wanted = [hashed_number(truth) or truth.replace(",", "").removesuffix(".0") for truth in _answers(answer)]
    return float(hashed_number(response) in wanted)


def format(response: str) -> float:
    """0.1 for a `<think>` block followed by an `<answer>` block; else -0.1."""
    return 0.1 if has_tags(response) else -0.1


def math(response: str, answer: Any, tags: bool = False) -> float:
    """The default reward. It is `accuracy`, plus `format` if `tags` is true."""
    return sum(_math_parts(response, answer, tags).values())


def length_penalty(response_ids: Sequence[int], limit: int, free: int = 0) -> float:
    """0 for a reply of up to `free` tokens. Beyond that it falls linearly, and reaches -1 at `limit` tokens."""
    if not 0 <= free < limit:
        raise ValueError(f"free={free} must be at least 0, and below limit={limit}")
    return -min(max(len(response_ids) - free, 0), limit - free) / (limit - free)


def _math_parts(response: str, answer: Any, tags: bool = False) -> dict[str, float]:
    if not isinstance(tags, bool):
        raise TypeError(f"tags={tags!r} must be true or false")
    return {"accuracy": accuracy(response, answer)} | ({"format": format(response)} if tags else {})


def _as_accuracy(reward: Callable[[str, Any], float]) -> Callable[[str, Any], dict[str, float]]:
    return lambda response, answer: {"accuracy": reward(response, answer)}


JUDGES_OF_ACCURACY: dict[str, Callable[..., Any]] = {
    "math": _math_parts,
    **{reward.__name__: _as_accuracy(reward) for reward in (exact, accuracy, gsm8k_strict)},
}
BUILTIN_REWARDS: dict[str, Callable[..., Any]] = {
    **JUDGES_OF_ACCURACY,
    "format": format,
    "length_penalty": length_penalty,
    "partial_accuracy": partial_accuracy,
}


def _answers(answer: Any) -> list[str]:
    options = answer if isinstance(answer, list | tuple) else [answer]
    if any(option is None or isinstance(option, dict) for option in options):
        raise TypeError(f"the answer must be text, a number or a list of those, not {answer!r}")
    return [str(option).strip() for option in options]
