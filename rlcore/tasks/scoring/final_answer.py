"""Finding the final answer in a reply or a worked solution. docs/maths.md states the rule.

Replies come from a model that is being rewarded, so every pattern here takes time in proportion to the text.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rlcore.tasks.thoughts import CLOSE, OPEN

MAX_ANSWER_CHARACTERS = 2000

_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed ([^\s${]+)")
_HASHES = re.compile(r"#{4,}+\s*")
_LABEL = re.compile(r"(?im)(?:^|(?<=[.!] ))[^\w\n]{0,8}(?:(?:the |my )?final |the )?answer[* ]{0,3}[:：]\**\s*")  # noqa: RUF001
_LATEX_WORDS = re.compile(r"\\(?:text[a-z]*|math[a-z]*|mbox|operatorname|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"(?<![^\W\d_])(?!(?:sqrt|sin|cos|tan|log|exp|inf|and)\b)[^\W\d_]{3,}")
_TWO_WORDS = re.compile(r"[^\W\d_]{2} [^\W\d_]{2}|[\u3000-\u9fff\uac00-\ud7af]")
_NUMBERED_HEADING = re.compile(r"\**\(?\w{1,2}[.):]\** \S")
_ONE_WORD_OR_CHOICE = re.compile(r"\W*(\w+\W*|[A-Z][).:]\** .*)")
_SCALES = r"pi|hundred|thousand|[a-z]+illion|percent"
_UNIT_IN_BRACKETS = r" ?\((?:[a-zA-Z. /]{2,}\^?[23]?|(?<= \()[a-zA-Z$])\)"
_UNIT_IN_WORDS = rf"( (?!({_SCALES})\b)[a-z]{{3,}}){{1,3}}"
_QUANTITY = re.compile(rf"(?P<amount>[^a-zA-Z]*\d)(?:{_UNIT_IN_BRACKETS}|{_UNIT_IN_WORDS})\.?")
# What may stand between the parts of one answer, as in `$x = \boxed{1}$ or $x = \boxed{2}$`.
_FILLER = re.compile(r"\\text[a-z]*|\\q?quad|\b[a-zA-Z](_\{?\w\}?)? ?=|[\s$\\()\[\]{}*,;/&]")
_JOINING_WORDS = re.compile(r"(and)?(or(maybe|perhaps|possibly|else)?)?")


class Answer(NamedTuple):
    text: str
    is_marked: bool  # if not, `text` is all that follows the thought, and the answer is somewhere in it


class _Mark(NamedTuple):
    start: int
    end: int
    text: str
    is_box: bool = False


def final_answer(text: str) -> Answer:
    text = text.rpartition(CLOSE)[2]
    if OPEN in text:
        return Answer("", is_marked=True)
    text = re.sub(r"[^\S\n]+", " ", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r" ?\n\s*", "\n", re.sub(r"-\\?\$(?=\d)", "-", text)).strip()
    before, closed, after = text.rpartition("</answer>")
    if closed and "<answer>" in before and _last_marked(after) is None:
        block = before.rpartition("<answer>")[2].strip()
        marked = _last_marked(block)
        return Answer(block, is_result(block)) if marked is None else Answer(marked, is_marked=True)
    marked = _last_marked(text)
    return Answer(text.replace("<answer>", " "), is_marked=False) if marked is None else Answer(marked, is_marked=True)


def is_result(text: str) -> bool:
    """Whether it is a number or a formula, perhaps with a unit, and no sentence."""
    if len(text) > MAX_ANSWER_CHARACTERS or not re.search(r"\w", text):
        return False
    return not _WORD.search(_LATEX_WORDS.sub(" ", without_unit(text)))


def is_sentence(text: str) -> bool:
    """Two words in a row make one. A single word may be a product of letters."""
    return bool(_TWO_WORDS.search(re.sub(r" (and|or) ", ", ", _LATEX_WORDS.sub(";", without_unit(text)))))


def without_unit(text: str) -> str:
    """`18 dollars` and `9 (apples)` are numbers. `3 million` and `5 March` are not."""
    quantity = _QUANTITY.fullmatch(text) if len(text) <= MAX_ANSWER_CHARACTERS else None
    return quantity["amount"] if quantity else text


def _last_marked(text: str) -> str | None:
    marks = sorted([*_boxes(text), *_lines(text)])
    if not marks:
        return None
    parts = [marks.pop()]
    while marks and parts[-1].is_box and marks[-1].is_box and _are_joined(text, marks[-1], parts[-1]):
        parts.append(marks.pop())
    return ", ".join(dict.fromkeys(part.text for part in reversed(parts)))


def _are_joined(text: str, first: _Mark, second: _Mark) -> bool:
    gap = second.start - first.end
    return 0 <= gap < 80 and bool(_JOINING_WORDS.fullmatch(_FILLER.sub("", text[first.end : second.start]).lower()))


def _boxes(text: str) -> Iterator[_Mark]:
    """A box that is never closed holds no answer, and still overrides those before it."""
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (box := opened.pop())["box"]:
            inside = text[box.end() : min(token.start(), box.end() + MAX_ANSWER_CHARACTERS + 2)].strip()
            if inside:  # replies repeat a prompt's "put it in \boxed{}"
                yield _Mark(box.start(), token.end(), inside, is_box=True)
    yield from (_Mark(box.start(), len(text), "") for box in opened if box["box"])
    yield from (_Mark(*box.span(), box[1].rstrip("."), is_box=True) for box in _BOX_WITHOUT_BRACES.finditer(text))


def _lines(text: str) -> Iterator[_Mark]:
    """Of each kind, the last line that holds a result. Markdown's headings begin with #### too."""
    for pattern in (_HASHES, _LABEL):
        end = len(text)
        for label in reversed(list(pattern.finditer(text))):
            line = text[label.end() : end].partition("\n")[0].strip(" *")
            line, end = re.sub(r"^<(.+)>$", r"\1", line), label.start()
            if pattern is _HASHES:
                is_answer = is_result(line) and not _NUMBERED_HEADING.match(line)
            else:
                is_answer = is_result(line) or bool(_ONE_WORD_OR_CHOICE.fullmatch(line[:MAX_ANSWER_CHARACTERS]))
            if is_answer:
                yield _Mark(label.start(), label.end() + len(line), line)
                break
