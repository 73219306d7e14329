"""The built-in rewards. For each, a list of answers means that any of them is right."""

import logging
import re
from decimal import Decimal
from typing import Any

_PLAIN_NUMBER = re.compile(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?")
_HEADING = re.compile(r"\**(\d+[.)] )?[^\W\d]{2}")  # in Markdown, "#### Step 1" and "#### 2. Add" are no results


def exact(response: str, answer: Any) -> float:
    """1 if the response is the answer, apart from white space around either; else 0."""
    return float(response.strip() in _answers(answer))


def accuracy(response: str, answer: Any) -> float:
    """1 if the response's final result equals the answer mathematically; else 0.

    On either side, the result is the line after the last `####`, or else a `\\boxed{}`, or else the last expression.
    """
    from math_verify import verify

    # math-verify's own time limits use signals, and count a slow check as a wrong answer. The caller has a deadline.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    result = _final_line(response)
    for truth in map(_final_line, _answers(answer)):
        if result == truth or verify(_parse_truth(truth), _parse(result), timeout_seconds=None):
            return 1.0
    return 0.0


def math(response: str, answer: Any) -> float:
    """The default reward: `accuracy`."""
    return accuracy(response, answer)


BUILTIN_REWARDS = {reward.__name__: reward for reward in (exact, accuracy, math)}


def _answers(answer: Any) -> list[str]:
    options = answer if isinstance(answer, list | tuple) else [answer]
    if any(option is None or isinstance(option, dict) for option in options):
        raise TypeError(f"the answer must be text, a number or a list of those, not {answer!r}")
    return [str(option).strip() for option in options]


def _final_line(text: str) -> str:
    if "####" in text:
        line = text.rpartition("####")[2].strip().partition("\n")[0]
        if text.rstrip().endswith(line) or not _HEADING.match(line):
            return line.strip()
    return text.strip()


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=None))


def _parse_truth(truth: str) -> list[Any]:
    if _PLAIN_NUMBER.fullmatch(truth) or re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", truth):
        return _parse(f"{Decimal(truth.replace(',', '')):f}")
    # A bare answer such as \frac{1}{2} or x+1 is LaTeX without its delimiters; a worked solution is prose.
    is_prose = "$" in truth.replace(r"\$", "") or r"\boxed" in truth or re.search(r"[a-zA-Z]{3} [a-zA-Z]{2}", truth)
    return _parse(truth if is_prose else f"${truth}$")
