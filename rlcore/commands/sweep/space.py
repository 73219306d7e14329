"""From `key=a,b` and `key=low..high` to each trial's overrides."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_origin

from rlcore.config.compose import EXPERIMENT, key_of, refuse_verl_keys
from rlcore.config.keys import type_of, without_null
from rlcore.core.errors import UserError

MAX_TRIALS = 1000
Choice = dict[str, str]  # a value, as typed, for each swept key
_RANGES = "write LOW..HIGH, or LOW..HIGH:log"


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def draw(self, generator: random.Random) -> str:
        high, share = self.high + self.is_whole, generator.random()
        value = self.low * (high / self.low) ** share if self.is_log else self.low + (high - self.low) * share
        if self.is_whole:
            return str(min(math.floor(value), int(self.high)))
        # Three digits make a readable name, and a narrow range gets more.
        digits = 3 + max(0, math.floor(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        return repr(min(max(float(f"{value:.{digits}g}"), self.low), self.high))


@dataclass(frozen=True)
class Space:
    settings: list[tuple[str, list[str] | Range]]  # in the order of the command, with the fixed ones

    @classmethod
    def of(cls, overrides: Sequence[str]) -> "Space":
        refuse_verl_keys(overrides)
        settings = []
        for override in overrides:
            if "=" not in override or not (key := key_of(override)):
                raise UserError(f"{override!r} is not an override; write key=a,b without spaces")
            settings.append((key, _values(key, override.partition("=")[2])))
        space = cls(settings)
        if not space.swept:
            raise UserError(
                f"nothing is swept; give a key several values, as in optim.lr=1e-6,1e-5, or a range: {_RANGES}"
            )
        for key in space.swept:
            # Several presets can apply at once, but only one of them can be swept.
            given = [values for own, values in settings if own == key and (key != EXPERIMENT or _varies(values))]
            if len(given) > 1:
                raise UserError(f"{key} is given twice; put all its values into one {key}=a,b")
            if key == "run.dir":
                raise UserError(
                    "run.dir cannot be swept: it names the sweep's one folder, in which each trial gets its own"
                )
        return space

    @property
    def swept(self) -> dict[str, list[str] | Range]:
        return {key: values for key, values in self.settings if _varies(values)}

    def overrides(self, choice: Choice) -> list[str]:
        return [
            f"{key}={values[0] if isinstance(values, list) and len(values) == 1 else choice[key]}"
            for key, values in self.settings
        ]

    def choices(self, trials: int | None, seed: int) -> list[Choice]:
        """The whole grid, or `trials` random points. A larger number begins with the same points."""
        lists = {key: values for key, values in self.swept.items() if isinstance(values, list)}
        ranges = [key for key in self.swept if key not in lists]
        if ranges and not trials:
            raise UserError(f"{ranges[0]} is a range, so the search is random; add --trials N")
        if (count := trials or math.prod(map(len, lists.values()))) > MAX_TRIALS:
            raise UserError(
                f"a sweep has at most {MAX_TRIALS:,} trials, and this has {count:,}; --trials N draws fewer"
            )
        if not trials:
            return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
        generator, drawn = random.Random(seed), dict[tuple[str, ...], Choice]()
        for _ in range(100 * trials):
            choice = {
                key: values.draw(generator)
                if isinstance(values, Range)
                else values[int(generator.random() * len(values))]
                for key, values in self.swept.items()
            }
            drawn.setdefault(tuple(choice.values()), choice)
            if len(drawn) == trials:
                return list(drawn.values())
        raise UserError(f"--trials {trials} is more than the {len(drawn)} different settings that these values give")

    def ends_of_ranges(self, choice: Choice) -> list[Choice]:
        """`choice` with each end of each range, so that the whole range is checked wherever the draws fall."""
        ranges = {key: values for key, values in self.swept.items() if isinstance(values, Range)}
        return [
            choice | {key: repr(int(end) if own.is_whole else end)}
            for key, own in ranges.items()
            for end in (own.low, own.high)
        ]


def _varies(values: list[str] | Range) -> bool:
    return isinstance(values, Range) or len(values) > 1


def _values(key: str, text: str) -> list[str] | Range:
    hint = str if key == EXPERIMENT else without_null(type_of(key))
    is_number = hint in (int, float)
    if is_number and "(" in text:
        raise UserError(f"{key}={text} is neither a number nor a range; {_RANGES}")
    if (is_number and ".." in text) or (hint is Any and re.fullmatch(r"[-+\d.e]+\.\.[-+\d.e]+(:\w*)?", text)):
        return _range(key, text, hint)
    is_text = hint is str or (hint is Any and not text.startswith(("[", "{", '"', "'")))
    if is_text and re.search(r"(?<!\\),\s", text):
        raise UserError(
            f"{key}={text} may be one text or several. For one text, write each comma as \\, and for several, write "
            "a,b without a space"
        )
    values = [each.replace("\\,", ",") for each in re.split(r"(?<!\\),", text)] if is_text else _outside_brackets(text)
    if is_number and text.startswith("["):
        raise UserError(f"{key}={text} is a list; write the values to sweep without brackets, as {key}=a,b")
    if (
        len(values) > 1
        and get_origin(hint) is list
        and not all(each.startswith("[") or each == "null" for each in values)
    ):
        raise UserError(f"{key} takes a list; write one as [a,b], or several to sweep as [a],[b]")
    if len(values) > 1 and "" in values:
        raise UserError(f"{key}={text} has an empty value; remove the spare comma, and any space after one")
    return values


def _outside_brackets(text: str) -> list[str]:
    values, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def _range(key: str, text: str, hint: Any) -> Range:
    ends, _, scale = text.partition(":")
    try:
        low, high = map(float, ends.split(".."))
    except ValueError:
        raise UserError(f"{key}={text} is not a range; {_RANGES}") from None
    is_whole = hint is int or (hint is Any and bool(re.fullmatch(r"-?\d+\.\.-?\d+", ends)))
    if scale not in ("", "log") or "..." in ends or not math.isfinite(high - low):
        fault = _RANGES
    elif low >= high:
        fault = "its first number must be below its second"
    elif scale == "log" and low <= 0:
        fault = "a logarithmic range must lie above 0"
    elif is_whole and not (low.is_integer() and high.is_integer()):
        fault = "this key takes whole numbers"
    else:
        return Range(low, high, scale == "log", is_whole)
    raise UserError(f"{key}={text} is not a valid range; {fault}")
