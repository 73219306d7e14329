"""Finding the final result in a reply or a worked solution, and comparing two results."""

import logging
import math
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
_SENTENCE = re.compile(rf"\S+ .* \$?({_NUMBER.pattern})( [a-z]+)*\.")  # that ends with its result
_WITH_UNIT = re.compile(rf"({_NUMBER.pattern})( (?!(pi|hundred|thousand|[a-z]+illion)\b)[a-z]{{3,}})+\.?")
_CHOICE = re.compile(r"([A-Z])[).:]\**\s.*", re.DOTALL)  # B) twelve
_BARE_PI = re.compile(r"(?<![\\a-zA-Z])pi\b|π")
_UNSPACED_SCRIPTS = re.compile(r"[\u3000-\u9fff\uac00-\ud7af]+")  # math-verify finds no number that touches a letter


def same_result(response: str, answer: str) -> bool:
    from math_verify import verify

    result, truth = _marked_result(response), _truth(answer)
    if _NOT_MATHS.fullmatch(truth):
        stated = _stated(result)
        return (_CHOICE.sub(r"\1", stated) if len(truth) == 1 else stated).casefold() == truth.casefold()
    if result == truth:
        return True
    wanted = _parse_truth(truth)
    return bool(verify(wanted, _parse_result(result), float_rounding=_decimals(wanted), timeout_seconds=None))


def is_near(response: str, answer: str) -> bool:
    """Both results are numbers, and the response's lies within a tenth of the answer."""
    if is_text(answer):
        return False
    wanted, given = _number(_parse_truth(_truth(answer))), _number(_parse_result(_marked_result(response)))
    return wanted is not None and given is not None and abs(given - wanted) <= abs(wanted) / 10


def is_text(answer: str) -> bool:
    """It is compared as text, and not as maths."""
    return bool(_NOT_MATHS.fullmatch(_truth(answer)))


def _truth(answer: str) -> str:
    truth = _marked_result(answer)
    if _NOT_MATHS.fullmatch(truth):
        truth = sentence[1] if (sentence := _SENTENCE.fullmatch(truth)) else _stated(truth)
    return quantity[1] if (quantity := _WITH_UNIT.fullmatch(truth)) else truth


def _decimals(wanted: list[Any]) -> int:
    """math-verify compares six, by which all small numbers are equal."""
    size = _number(wanted)
    return 6 if size is None else 6 + max(0, -math.floor(math.log10(abs(size) or 1e-9)) - 3)


def _number(parsed: list[Any]) -> Fraction | None:
    try:
        return Fraction(f"{float(parsed[0]):.15g}")  # in decimals, so that 1.1 is exactly a tenth from 1
    except (IndexError, TypeError, ValueError, OverflowError):
        return None


def _marked_result(text: str) -> str:
    """After the thinking: what the last <answer> block holds, or the last #### line; else all of the text."""
    text = (text.rpartition("</think>")[2].strip() or text).replace("\N{MINUS SIGN}", "-")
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
    boxes = re.findall(r"\\boxed\{(?:\\(?:text|math)[a-z]*\{)*([^{}]*)", text)
    words = boxes[-1] if boxes else re.split(r"(?i)answer(?: is|:)", text)[-1]
    return words.strip(" \n.:!*()\"'")


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    # math-verify's own time limits use signals, and count a slow check as a wrong answer. The caller has a deadline.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return list(parse(_UNSPACED_SCRIPTS.sub(r" \g<0> ", _BARE_PI.sub(r"\\pi ", text)), parsing_timeout=None))


def _parse_result(result: str) -> list[Any]:
    """Outside LaTeX's delimiters, math-verify would read `2pi` or `2x+1` as a number."""
    if _NUMBER.fullmatch(result):
        return _parse_truth(result)
    words = re.sub(r"\\[a-zA-Z]+", "", _BARE_PI.sub("", result))
    is_formula = re.search(r"[a-zπ]", result) and re.fullmatch(r"[\w\\{}()^+*/. -]+", result) and words.isascii()
    return (is_formula and not re.search(r"[a-zA-Z]{2}", words) and _parse(f"${result}$")) or _parse(result)


def _parse_truth(truth: str) -> list[Any]:
    if _NUMBER.fullmatch(truth):
        return _parse(f"{Decimal(truth.replace(',', '')):f}")
    # A bare answer such as \frac{1}{2} or x+1 is LaTeX without its delimiters; a worked solution is prose.
    is_prose = "$" in truth.replace(r"\$", "") or r"\boxed" in truth or re.search(r"[a-zA-Z]{3} [a-zA-Z]{2}", truth)
    return _parse(truth if is_prose else f"${truth}$")
