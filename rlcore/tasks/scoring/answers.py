"""Finding the final result in a reply or a worked solution, and comparing two results."""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?([eE][-+]?\d{1,3})?")
_HEADING = re.compile(r"\**(\d+[.)] )?[^\W\d]{2}")  # in Markdown, "#### Step 1" and "#### 2. Add" are no results
# As maths, a word is a product of letters, a date a difference and a time a ratio.
_NOT_MATHS = re.compile(
    r"(?!pi$|inf$)[^\W\d]{2}[\w\s,.:'!?-]*|[A-Z]|\d+([-/.])\d+\1\d+|\d\d?:[0-5]\d(:\d\d)?( ?[aApP][mM])?"
)


def same_result(response: str, answer: str) -> bool:
    from math_verify import verify

    result, truth = _marked_result(response), _marked_result(answer)
    if _NOT_MATHS.fullmatch(truth):
        truth = _stated(truth)
    if _NOT_MATHS.fullmatch(truth):
        return _stated(result).casefold() == truth.casefold()
    return result == truth or bool(verify(_parse_truth(truth), _parse(result), timeout_seconds=None))


def is_near(response: str, answer: str) -> bool:
    """Both results are numbers, and the response's lies within a tenth of the answer."""
    truth = _marked_result(answer)
    if _NOT_MATHS.fullmatch(_stated(truth)):
        return False
    wanted, given = _number(_parse_truth(truth)), _number(_parse(_marked_result(response)))
    return wanted is not None and given is not None and abs(given - wanted) <= abs(wanted) / 10


def _number(parsed: list[Any]) -> Fraction | None:
    try:
        return Fraction(f"{float(parsed[0]):.15g}")  # in decimals, so that 1.1 is exactly a tenth from 1
    except (IndexError, TypeError, ValueError, OverflowError):
        return None


def _marked_result(text: str) -> str:
    """What the last <answer> block holds, or the last #### line; else all of the text."""
    text = re.sub(r"-\\?\$(?=\d)", "-", text).strip().rstrip("#").strip() or text
    if blocks := re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL):
        text = blocks[-1].strip()
    if "####" in text:
        line = text.rpartition("####")[2].strip().partition("\n")[0].strip()
        if not _HEADING.match(line) or (text.endswith(line) and r"\boxed" not in text):
            return re.sub(r"^<(.+)>$", r"\1", line)
    return text


def _stated(text: str) -> str:
    """The words in the last box, or after the last "answer is", without the punctuation around them."""
    boxes = re.findall(r"\\boxed\{(?:\\text\{)?([^{}]*)", text)
    words = boxes[-1] if boxes else re.split(r"(?i)answer(?: is|:)", text)[-1]
    return words.strip(" \n.:!*()\"'")


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    # math-verify's own time limits use signals, and count a slow check as a wrong answer. The caller has a deadline.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return list(parse(text, parsing_timeout=None))


def _parse_truth(truth: str) -> list[Any]:
    if _NUMBER.fullmatch(truth):
        return _parse(f"{Decimal(truth.replace(',', '')):f}")
    # A bare answer such as \frac{1}{2} or x+1 is LaTeX without its delimiters; a worked solution is prose.
    is_prose = "$" in truth.replace(r"\$", "") or r"\boxed" in truth or re.search(r"[a-zA-Z]{3} [a-zA-Z]{2}", truth)
    return _parse(truth if is_prose else f"${truth}$")
