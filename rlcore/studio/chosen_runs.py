"""Which runs the page shows, and in which colours. Both are in the address, so a colleague sees the same."""

from collections.abc import Iterable
from itertools import count

import streamlit as st

from rlcore.studio import address

# These can be told apart on a light and on a dark background.
_PALETTE = (
    *("#3b82f6", "#f97316", "#16a34a", "#dc2626", "#a855f7", "#06b6d4"),
    *("#eab308", "#ec4899", "#a16207", "#84cc16", "#7c8798", "#0f766e"),
)
_AT_FIRST = 3


def chosen() -> dict[str, int]:
    """Each run with the number of its colour."""
    names = list(dict.fromkeys(address.read("run") or []))
    numbers = "".join(address.read("colours") or []).split(".")
    stated = {name: int(text) for name, text in zip(names, numbers, strict=False) if text.isdecimal() and len(text) < 5}
    return _coloured(names, stated)


def choose(names: Iterable[str]) -> None:
    """Runs that stay keep their colours."""
    before = chosen()
    st.session_state["colours"] = st.session_state.get("colours", {}) | before
    colours = _coloured(list(dict.fromkeys(names)), before)
    address.write_all({"run": colours, "colours": [".".join(map(str, colours.values()))]})


def take_in(names: list[str]) -> None:
    """`names` are all runs, the newest first. A new view gets the newest, and later each run that starts."""
    known = st.session_state.get("known runs", set(names))
    st.session_state["known runs"] = known | set(names)
    if address.read("run") is None:
        new = names[:_AT_FIRST]
    else:
        new = [name for name in names if name not in known] if address.read("follow") != ["False"] else []
    if new:
        choose([*chosen(), *new])


def colour_of(number: int) -> str:
    return _PALETTE[number % len(_PALETTE)]


def is_dashed(number: int) -> bool:
    """For when the colours have run out."""
    return bool(number // len(_PALETTE) % 2)


def _coloured(names: list[str], fixed: dict[str, int]) -> dict[str, int]:
    """A run that comes back gets the colour that it had, unless another has taken it."""
    earlier: dict[str, int] = st.session_state.get("colours", {})
    colours = {name: fixed[name] for name in names if name in fixed}
    for name in (name for name in names if name not in fixed):
        own = [earlier[name]] if name in earlier else []
        unused = [number for number in range(len(_PALETTE)) if number not in earlier.values()]
        taken = set(colours.values())
        free = [number for number in [*own, *unused] if number not in taken]
        colours[name] = free[0] if free else next(number for number in count() if number not in taken)
    return {name: colours[name] for name in names}
