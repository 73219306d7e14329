"""A reply's reasoning. It stands between think tags at the start of the text, or in a field of the message.

The template, the recipe, a workflow or the model may open it.
"""

import re

OPEN, CLOSE = "<think>", "</think>"
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_OPEN_AT_END = re.compile(rf"{OPEN}\s*\Z")


def opened_by(prompt: str) -> str:
    """The think tag with which a template has begun the reply, if it has."""
    return found[0] if (found := _OPEN_AT_END.search(prompt[-32:])) else ""


def is_open(reply: str) -> bool:
    """Whether the text ends inside a thought."""
    return reply.rfind(OPEN) > reply.rfind(CLOSE)


def is_all_thought(reply: str) -> bool:
    """Whether the text begins with a thought and never leaves it."""
    return reply.lstrip().startswith(OPEN) and CLOSE not in reply


def continuation(reply: str, text: str) -> str:
    """`text` as it can follow `reply`: it does not open a thought that is open already."""
    if not (is_open(reply) and text.lstrip().startswith(OPEN)):
        return text
    rest = text.lstrip().removeprefix(OPEN)
    return rest.removeprefix("\n") if reply.endswith("\n") else rest


def split_thought(content: str) -> tuple[str, str]:
    """The thought with its tags and the white space after them, and the answer. The opening tag may be missing."""
    answer = content.partition(CLOSE)[2].lstrip() if CLOSE in content else content
    return content[: len(content) - len(answer)], answer


def has_stray_tags(reply: str) -> bool:
    """Whether it has a closing tag, and is not simply one thought and then an answer. It may be quoting the tag."""
    thought, closed, answer = reply.lstrip().partition(CLOSE)
    is_quoted = not thought.startswith(OPEN) and thought.endswith((" ", '"', "'", "`")) and not answer.startswith("\n")
    return bool(closed) and (is_quoted or OPEN in thought[1:] or CLOSE in answer)


def without_tags(text: str) -> list[str]:
    """The pieces of `text` between think tags, without the blank ones."""
    return [piece.strip() for piece in re.split(f"{OPEN}|{CLOSE}", text) if piece.strip()]


def with_tags(thought: str) -> str:
    """As Qwen3 and DeepSeek-R1 write a thought before the answer."""
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n"
