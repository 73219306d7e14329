"""Guesses at the form in which a reward wants its final answer. A form is a reply with %s in the answer's place."""

import re
from collections.abc import Iterator

COMMON_FORMS = ("Answer: %s", "The answer is %s.", "Final answer: %s", "<answer>%s</answer>", '{"answer": "%s"}')
_MOST_FROM_A_PROMPT = 8  # each costs calls of the reward, which may be a paid judge
_ENDS = 2000  # characters; instructions stand at the start or the end of a long prompt

# How prompts mark the answer's place: X, $Answer, ANSWER, <number>, {answer}, [letter] or dots.
_PLACE = r"(?:\$[A-Za-z_]+\b|\b(?:X|N|ANSWER)\b(?!:)|<[a-z_ ]+>|\{[a-z_ ]*\}|(?<!\[)\[[a-z_ ]+\]|\.\.\.|…)"
_QUOTED = re.compile(r"""(?<!\w)(?:"([^"\n]{2,60})"|'([^'\n]{2,60})'|`([^`\n]{2,60})`|“([^”\n]{2,60})”)(?!\w)""")
_LABELLED = re.compile(rf"((?:\b[A-Z]\w* )?\b\w+ ?[:=] ?){_PLACE}")


def forms_asked_for(prompt: str) -> list[str]:
    """Such as "Result = %s" for the prompt 'End with "Result = X".'"""
    if len(prompt) > 2 * _ENDS:
        prompt = f"{prompt[:_ENDS]}\n{prompt[-_ENDS:]}"
    return list(dict.fromkeys(_candidates(prompt)))[:_MOST_FROM_A_PROMPT]


def _candidates(prompt: str) -> Iterator[str]:
    if tags := list(dict.fromkeys(re.findall(r"</(\w+)>", prompt))):
        yield "".join(f"<{tag}>Let me see.</{tag}>\n" for tag in tags[:-1]) + f"<{tags[-1]}>%s</{tags[-1]}>"
    quotes = [quote[quote.lastindex or 0] for quote in _QUOTED.finditer(prompt)]
    for quote in quotes:
        if places := list(re.finditer(_PLACE, quote)):
            yield f"{quote[: places[-1].start()]}%s{quote[places[-1].end() :]}"
    yield from (f"{label}%s" for label in _LABELLED.findall(prompt))
    yield from (f"{quote.rstrip()} %s" for quote in quotes if not re.search(_PLACE, quote))  # as in: after "=>"
