"""The built-in rewards. For each, a list of answers means that any of them is right."""

from typing import Any

from rlcore.tasks.answers import same_result


def exact(response: str, answer: Any) -> float:
    """1 if the response is the answer, apart from white space around either; else 0."""
    return float(response.strip() in _answers(answer))


def accuracy(response: str, answer: Any) -> float:
    """1 if the response's final result equals the answer: mathematically, or as text for words and dates; else 0."""
    return float(any(same_result(response, truth) for truth in _answers(answer)))


def math(response: str, answer: Any) -> float:
    """The default reward: `accuracy`."""
    return accuracy(response, answer)


BUILTIN_REWARDS = {reward.__name__: reward for reward in (exact, accuracy, math)}


def _answers(answer: Any) -> list[str]:
    options = answer if isinstance(answer, list | tuple) else [answer]
    if any(option is None or isinstance(option, dict) for option in options):
        raise TypeError(f"the answer must be text, a number or a list of those, not {answer!r}")
    return [str(option).strip() for option in options]
