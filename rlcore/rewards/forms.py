"""The forms in which a prompt may ask for the final result."""

import re
from collections.abc import Callable
from typing import NamedTuple

_TAG = re.compile(r"</?(?:think|answer)>")
_HASHES = re.compile(r"#### (-?[\d.,]+)")


class Form(NamedTuple):
    holds: Callable[[str], bool]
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
