"""Finding the final answer in a reply or a worked solution. docs/maths.md states the rule.

The first part tells a result from the words around it, such as its unit. The second finds the boxes and labelled lines
that mark an answer. Replies come from a model that is being rewarded, so every pattern either takes time in proportion
to the text, or runs on at most `MAX_ANSWER_CHARACTERS`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rlcore.chat.thoughts import CLOSE, OPEN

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


# Besides the think tags: those that prompts often ask for, Magistral's, and GPT-OSS's channels.
_OPENS_THOUGHT = re.compile(rf"{OPEN}|<thinking>|<reasoning>|\[THINK\]|<\|channel\|>analysis")
_CLOSES_THOUGHT = re.compile(rf"{CLOSE}|</thinking>|</reasoning>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed ([^\s${]+)")
_HASHES = re.compile(r"#{4,}+\s*")
_LABEL = re.compile(
    r"(?im)(?:^|(?<=[.!] ))[^\w\n]{0,8}(?:(?:(?:the |my )?final |the )?answer|答案)[* ]{0,3}[:\uff1a]\**\s*(?:option )?"
)
_ANSWER_IS = re.compile(
    r"(?i)(?<!if the )(?<!whether the )\b(answer|correct option) is\b[:*]*\s*(approximately |about )?"
)
_NUMBERED_HEADING = re.compile(r"\**\(?\w{1,2}[.):]\** \S")
_ONE_WORD_OR_CHOICE = re.compile(r"\W*(\w+\W*|[A-Z][).:]\** .*)")
_PHRASE = re.compile(r"[^\W\d]+( [^\W\d]+){1,2}\W*")
_WORKING = re.compile(r"\d[^=]{0,20}=|:$")
# What may stand between the parts of one answer, as in `$x = \boxed{1}$ and $y = \boxed{2}$`.
_FILLER = re.compile(r"\\text[a-z]*|\\q?quad|\b[a-zA-Z](_\{?\w\}?)? ?=|\n(-|\d\.) |[\s$\\()\[\]{}*,;/&]")
_CORRECTION = re.compile(r"\b(no|not|wait|rather|actually|sorry|wrong)\b")
_MAX_CANDIDATES = 16  # lines of one kind that are examined, from the end


class Answer(NamedTuple):
    text: str
    is_marked: bool  # if not, `text` is all that follows the thought, and the answer is somewhere in it
    parts: tuple[str, ...] = ()  # the boxes, if `text` joins several


class _Mark(NamedTuple):
    start: int
    end: int
    text: str
    is_box: bool = False
    is_sentence: bool = False  # the answer is somewhere in it, or after it


class _Line(NamedTuple):
    text: str  # what follows a label
    is_below: bool  # whether the label stands on a line of its own
    rest: str  # the lines after it, up to the next such label
    reply: str


def final_answer(text: str) -> Answer:
    text = _CLOSES_THOUGHT.split(text)[-1]
    if _OPENS_THOUGHT.search(text):
        return Answer("", is_marked=True)
    text = _tidied(text)
    before, closed, after = text.rpartition("</answer>")
    if closed and "<answer>" in before and not ((later := _last_marked(after)) and later.is_marked):
        block = before.rpartition("<answer>")[2].strip()
        return _last_marked(block) or Answer(block, is_result(block))
    return _last_marked(text) or Answer(text.replace("<answer>", " "), is_marked=False)


def _tidied(text: str) -> str:
    text = re.sub(r"[^\S\n]+", " ", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r" ?\n\s*", "\n", re.sub(r"-\\?\$(?=\d)", "-", text)).strip()
    text = re.sub(r"(?<=\d)(\\[, ]|\{,\}|,\\!)(?=\d{3}(?!\d))", "", text)  # LaTeX's ways to group thousands
    text = re.sub(r"(?m)^(\$\$|\\\[)\n(.*)\n(\$\$|\\\])", r"\1\2\3", text)  # a displayed formula is one line
    return re.sub(r" or (maybe|perhaps|possibly) ", " or ", text)


def _last_marked(text: str) -> Answer | None:
    marks = sorted([*_boxes(text), *_lines(text)])
    while marks and marks[-1].is_sentence:
        sentence = marks.pop()
        if marks and not _repeats(sentence.text, marks[-1].text):
            return Answer(text[sentence.start :], is_marked=False)
    if not marks:
        return None
    parts = [marks.pop()]
    boxes = [mark for mark in marks if mark.is_box] if parts[0].is_box else []
    while boxes and _are_joined(text, boxes[-1], parts[-1]):
        parts.append(boxes.pop())
    texts = tuple(dict.fromkeys(part.text for part in reversed(parts)))
    return Answer(", ".join(texts), is_marked=True, parts=texts if len(texts) > 1 else ())


def _repeats(sentence: str, answer: str) -> bool:
    """Whether a closing sentence only puts an answer into words. One with another number corrects it."""
    said, given = (set(re.findall(r"\d+", re.sub(r",(?=\d{3})", "", each))) for each in (sentence, answer))
    return given <= said


def _are_joined(text: str, first: _Mark, second: _Mark) -> bool:
    if not 0 <= second.start - first.end < 80:
        return False
    gap = text[first.end : second.start].lower()
    return _FILLER.sub("", gap) in ("", "and") or bool(re.search(r"\bor\b", gap) and not _CORRECTION.search(gap))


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
    """Of each kind, the last line that holds an answer."""
    for pattern, read in ((_HASHES, _after_hashes), (_LABEL, _after_label), (_ANSWER_IS, _after_answer_is)):
        end = len(text)
        for label in reversed(list(pattern.finditer(text))[-_MAX_CANDIDATES:]):
            line, _, rest = text[label.end() : end].partition("\n")
            line, end = re.sub(r"^<(.+)>$", r"\1", line.strip(" *")), label.start()
            if answer := read(_Line(line, label[0].endswith("\n"), rest, text)):
                yield _Mark(label.start(), label.end() + len(line), answer)
                break
            if pattern is _LABEL and re.search(r"\d", line):
                yield _Mark(label.start(), label.end() + len(line), line, is_sentence=True)
                break


def _after_hashes(line: _Line) -> str | None:
    """Markdown's headings begin with #### too. So where text follows, only a number or a letter is an answer."""
    if not is_result(line.text) or _NUMBERED_HEADING.match(line.text):
        return None
    if line.rest:
        bare = line.text if "\\boxed" in line.reply else without_unit(line.text)
        return line.text if re.fullmatch(r"[A-Z]|(\\[a-z]++|[^a-zA-Z=])+", bare) else None
    return line.text


def _after_label(line: _Line) -> str | None:
    text = line.text[: MAX_ANSWER_CHARACTERS + 1]
    if line.rest and line.is_below:  # such a label often heads the whole solution
        return text if is_result(text) and not _WORKING.search(text) and not _NUMBERED_HEADING.match(text) else None
    if text.startswith(("1. ", "1) ")) and re.search(r"(?m)^2[.)] ", line.rest):
        return None
    if is_result(text) or _ONE_WORD_OR_CHOICE.fullmatch(text) or (not line.rest and _PHRASE.fullmatch(text)):
        return text
    return leading_result(text)


def _after_answer_is(line: _Line) -> str | None:
    """A word does not count here: "the answer is correct" is no answer."""
    if line.is_below and line.rest and _WORKING.search(line.text):
        return None
    return line.text if re.match(r"\(?[A-Z]\)", line.text) else leading_result(line.text)
