"""A reply's reasoning, which stands between think tags at the start of its text, or in a field of its own."""

import re

OPEN, CLOSE = "<think>", "</think>"
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")


def split_thought(content: str) -> tuple[str, str]:
    """The thought with its tags and the white space after them, and the answer. The opening tag may be missing."""
    answer = content.partition(CLOSE)[2].lstrip() if CLOSE in content else content
    return content[: len(content) - len(answer)], answer


def without_tags(text: str) -> list[str]:
    """The stretches of `text` that think tags separate, without those that are blank."""
    return [piece.strip() for piece in re.split(f"{OPEN}|{CLOSE}", text) if piece.strip()]


def with_tags(thought: str) -> str:
    """As Qwen3 and DeepSeek-R1 write a thought before the answer."""
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n"
