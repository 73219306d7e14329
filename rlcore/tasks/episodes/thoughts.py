"""The <think> block of a reply, which the template, the recipe, a workflow or the model may open."""

OPEN, CLOSE = "<think>", "</think>"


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
