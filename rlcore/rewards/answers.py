"""Comparing a reply's final answer with reference answers: as text, as plain numbers, or as maths."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from rlcore.rewards import symbolic
from rlcore.rewards.final_answer import (
    MAX_ANSWER_CHARACTERS,
    UNSPACED,
    Answer,
    final_answer,
    is_result,
    is_sentence,
    without_unit,
)

_NUMBER = re.compile(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?([eE][-+]?\d{1,3})?", re.ASCII)
# As maths, a word is a product of letters, a date a difference and a time a ratio.
_NOT_MATHS = re.compile(
    r"(?!pi$|inf$)[^\W\d]{2}[\w\s,.:'!?-]*|[A-Z]|\d+([-/.])\d+\1\d+|\d\d?:[0-5]\d(:\d\d)?( ?[aApP]\.?[mM]\.?)?"
)
_VARIABLES = re.compile(r"(?!no$)[a-z]{1,3}( ?- ?\d*[a-z]{0,3})*")
_SENTENCE = re.compile(rf"\S+ .* \$?({_NUMBER.pattern})( [a-z]+)*\.")  # that ends with its result
_CHOICE = re.compile(r"([A-Z])[).:]\**\s(?!.*\b(or|and) \(?[A-Z]\b).*")  # B) twelve
_ANNOUNCEMENT = re.compile(r"(?i)answer(?: is:?|\**:)\**\s*|#{4,}+")
_TEXT_COMMAND = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}")
_RANGE = re.compile(r"\d\W* or (more|less|fewer|so|higher|lower)\b")
_PROSE = re.compile(r"\n|[.:] |(?<![\\\w])[a-zA-Z]{2} ")
_DELIMITERS = re.compile(r"(?<!\\)(\$|\\[()\[\]])")
_BARE_PI = re.compile(r"(?<![\\a-zA-Z])pi\b|π")
_BARE_ROOT = re.compile(r"(?:(?<!\\)sqrt|√) ?(?:\(([^()]*)\)|(\d+))")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d{1,20}(?:\.\d{1,20})?)[eE]\+?(-?\d{1,3})\b")
_AS_TYPED = [
    ("²", "^{2}"),
    ("³", "^{3}"),
    ("½", r"\\frac{1}{2}"),
    ("¼", r"\\frac{1}{4}"),
    ("¾", r"\\frac{3}{4}"),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d)([a-hj-z])$", r"\\cdot{\1}"),  # math-verify would drop the `t` of `3t` as a unit
]
_UNSPACED_SCRIPTS = re.compile(f"{UNSPACED}+")  # math-verify finds no number that touches a letter


def is_right(response: str, references: Sequence[str], *, or_near: bool = False) -> bool:
    """With `or_near`, a number within a tenth of a reference is right too."""
    given, wanted = final_answer(response), list(map(_reference, references))
    boxes = [Answer(part, is_marked=True) for part in given.parts]
    if len(boxes) == 2 and all(_equals_any(box, wanted, or_near) for box in boxes):  # one answer, spelled twice
        return True
    return bool(given.text) and _equals_any(given, wanted, or_near)


def _equals_any(given: Answer, references: list[Answer], or_near: bool) -> bool:
    number, undecided = _plain_number(given), []
    is_range = given.is_marked and _RANGE.search(_words(given))
    for wanted in references:
        if wanted.text and _same_words(given, wanted):
            return True
        if _is_text(wanted) or is_range:
            continue
        if number is None or (truth := _plain_number(wanted)) is None:
            undecided.append(_for_math_verify(wanted))
        elif _same_number(number, truth) or (or_near and abs(number - truth) <= abs(truth) * symbolic.NEAR):
            return True
    if not undecided or (given.is_marked and len(given.text) > MAX_ANSWER_CHARACTERS):
        return False
    return symbolic.equals_any(_for_math_verify(given), undecided, or_near)


def is_text(reference: str) -> bool:
    """Whether it is compared as text only, and not as maths."""
    return _is_text(_reference(reference))


def _is_text(wanted: Answer) -> bool:
    text = _TEXT_COMMAND.sub(r"\1", wanted.text).strip()
    # Products of variables are written in the alphabet's order, as in `xy`, and words seldom are.
    if _VARIABLES.fullmatch(wanted.text) and all(list(run) == sorted(run) for run in re.findall("[a-z]+", text)):
        return False
    return bool(_NOT_MATHS.fullmatch(re.sub(r"^\(([A-Z])\)$", r"\1", text)))


def _reference(reference: str) -> Answer:
    text, is_marked, _ = final_answer(reference)
    if not is_marked and _NOT_MATHS.fullmatch(text) and (sentence := _SENTENCE.fullmatch(text)):
        return Answer(sentence[1], is_marked=True)
    if not is_marked and "####" in text:
        text = _words(Answer(text, is_marked))
    return Answer(text, is_marked or not (is_sentence(text) or "\n" in text))  # a bare answer needs no mark


def _same_words(given: Answer, wanted: Answer) -> bool:
    if given.text == wanted.text:
        return True
    truth, stated = _words(wanted), _words(given)
    if not (_is_text(wanted) or truth.isalpha()):  # a formula would have lost its brackets or its factorial sign
        return False
    return (_CHOICE.sub(r"\1", stated) if len(truth) == 1 else stated).casefold() == truth.casefold()


def _words(answer: Answer) -> str:
    """Without the punctuation around them. If they are not marked, the line that follows the last "answer is"."""
    text = answer.text
    if not answer.is_marked and len(pieces := _ANNOUNCEMENT.split(text.rstrip("#\n "))) > 1:
        text = re.split(r"\n|,? (?:because|since) ", pieces[-1].strip())[0]
    for _ in range(2):  # as in \text{\textbf{B}}
        text = _TEXT_COMMAND.sub(r"\1", text[:MAX_ANSWER_CHARACTERS])
    return re.sub(" +", " ", _DELIMITERS.sub("", text)).strip(" \n.:!*()\"'")


def _formula(answer: Answer) -> str | None:
    """The answer as bare LaTeX, or None if it stands in a sentence."""
    if len(answer.text) > MAX_ANSWER_CHARACTERS or is_sentence(answer.text):
        return None
    if not answer.is_marked and (_PROSE.search(answer.text) or not is_result(answer.text)):
        return None
    formula = _DELIMITERS.sub("", answer.text).strip(" \n*").removesuffix(".").strip(" *")
    if (wrapped := _TEXT_COMMAND.fullmatch(formula)) and _NUMBER.fullmatch(without_unit(wrapped[1])):
        formula = wrapped[1]
    formula = without_unit(formula)
    return formula.replace(" ", "") if re.fullmatch(r"-?\d{1,3}( \d{3})+", formula) else formula


def _plain_number(answer: Answer) -> Fraction | None:
    formula = _formula(answer) or ""
    return Fraction(Decimal(formula.replace(",", ""))) if _NUMBER.fullmatch(formula) else None


def _same_number(given: Fraction, wanted: Fraction) -> bool:
    decimals = symbolic.decimals_for(wanted)
    return round(given, decimals) == round(wanted, decimals)


def _for_math_verify(answer: Answer) -> str:
    """math-verify has its own ideas of where an answer stands. It is given a text in which they agree with ours."""
    formula = _formula(answer)
    if formula and _NUMBER.fullmatch(formula):
        return f"{Decimal(formula.replace(',', '')):f}"
    text = _BARE_ROOT.sub(r"\\sqrt{\1\2}", _BARE_PI.sub(r"\\pi ", formula or answer.text))
    text = _SCIENTIFIC.sub(r"$\1\\times 10^{\2}$" if formula is None else r"\1\\times 10^{\2}", text)
    if formula:
        for pattern, latex in _AS_TYPED:
            text = re.sub(pattern, latex, text)
        text = re.sub(r",? (and|or) ", ", ", text.replace("\n", " "))
        return "$" + re.sub(r"([-+*/=]) ", r"\1", text) + "$"  # after a space, the `c` of `ab - c` would be a unit
    text = re.sub(r"(?i)answer|\\boxed", "result", text[-MAX_ANSWER_CHARACTERS:])
    text = re.sub(r"(?<![\d.$])(-?\d[\d./]{0,20}) or (-?\d[\d/]{0,20}(?:\.\d+)?)", r"$\1, \2$", text)  # a hedge
    return _UNSPACED_SCRIPTS.sub(r" \g<0> ", text)
