"""Telling a result from the words around it: its unit, and the sentence that it stands in.

Replies come from a model that is being rewarded, so no pattern here runs on more than `MAX_ANSWER_CHARACTERS`.
"""

import re

MAX_ANSWER_CHARACTERS = 2000
UNSPACED = r"[\u3000-\u9fff\uac00-\ud7af]"  # Chinese, Japanese and Korean, whose words may be one character long

_LATEX_WORDS = re.compile(r"\\(?:text[a-z]*|math[a-z]*|mbox|operatorname|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_FUNCTIONS = "sqrt|sin|cos|tan|log|exp|inf"
_WORD = re.compile(rf"(?<![^\W\d_])(?!(?:{_FUNCTIONS}|and)\b)[^\W\d_]{{3,}}|{UNSPACED}")
_TWO_WORDS = re.compile(rf"[^\W\d_]{{2}} [^\W\d_]{{2}}|{UNSPACED}")

_SCALES = r"pi|hundred|thousand|[a-z]+illion|percent|dozen|halves|thirds|fourths|fifths|tenths|squared|cubed"
_MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
_SYMBOL = r"(?:[kcmµnMG]?(?:[mgsLlNJWV]|Pa|Hz|mol)|mph|ft|lb|oz|hr?|min|°[CF]|K)(?:\^?[23]|[²³])?"
_UNITS = (
    r" ?\((?:[a-zA-Z. /]{2,}\^?[23]?|(?<= \()(?:[a-zA-Z$%]|°[CF]|(?=[^)]*[a-z]{3})[a-zA-Z' -]+))\)",
    rf"( (?!({_SCALES}|{_MONTHS})\b)[A-Za-z][a-z]{{2,}}){{1,3}}",
    rf" {_SYMBOL}(?:/{_SYMBOL})?",
    rf" ?(?![十百千万亿]){UNSPACED}{{1,3}}",
)
_QUANTITY = re.compile(rf"[€£¥₹]?(?P<amount>(?:(?!{UNSPACED})[^a-zA-Z])*\d(?:[eE][-+]?\d+)?)(?:{'|'.join(_UNITS)})?\.?")

# Where prose takes over from a result. Letters after an operator are a product of variables.
_END_OF_RESULT = re.compile(
    rf"[.!?]\** |(?<![-+/=^<>])(?<! \*) (?!(?:or|and|ln|{_FUNCTIONS}|{_SCALES})\b)[^\W\d_]{{2}}|{UNSPACED}"
)
_REASON = re.compile(r"[.!?]| (because|since)\b")


def is_result(text: str) -> bool:
    """Whether it is a number or a formula, perhaps with a unit, and no sentence."""
    if len(text) > MAX_ANSWER_CHARACTERS or not re.search(r"\w", text):
        return False
    return not _WORD.search(_LATEX_WORDS.sub(" ", without_unit(text)))


def is_sentence(text: str) -> bool:
    """Two words in a row make one. A single word may be a product of letters."""
    return bool(_TWO_WORDS.search(re.sub(r" (and|or) ", ", ", _LATEX_WORDS.sub(";", without_unit(text)))))


def without_unit(text: str) -> str:
    """`18 dollars`, `€18`, `60 km/h` and `9 (apples)` are numbers. `3 million` and `5 March` are not."""
    quantity = _QUANTITY.fullmatch(text) if len(text) <= MAX_ANSWER_CHARACTERS else None
    return quantity["amount"] if quantity else text


def leading_result(line: str) -> str | None:
    """The result with which a line begins, such as the 18 of `18, since she sells 9 eggs`."""
    line = line[:MAX_ANSWER_CHARACTERS]
    prose = _END_OF_RESULT.search(_LATEX_WORDS.sub(lambda command: "0" * len(command[0]), line))
    head, rest = (line[: prose.start()], line[prose.start() :]) if prose else (line, "")
    if head.endswith(" or"):  # as in `5 or more`, which is not 5
        return line.strip(" *")
    if rest and head.count("(") > head.count(")") + head.count("]"):  # a remark in brackets has begun
        head = head.rpartition("(")[0]
    head = head.removesuffix(" and").rstrip(" *,;:.").lstrip(" *")
    is_choice = re.search(r"\b[A-Z]\b", head) and (not rest or _REASON.match(rest))  # unlike "A total of 12"
    is_maths = re.search(r"[\d\\$+=]| - ", head)
    return head if (is_choice or is_maths) and is_result(head) and not re.match(r"[a-zA-Z]{2} ", head) else None
