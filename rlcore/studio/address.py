"""The user's choices, kept in the page's address, so that a view survives a reload and can be sent to someone.

Pass `one_of`, `some_of`, `typed` or `opened` to a widget, and its value is kept under that name:

    step = st.selectbox("Step", steps, **address.one_of("step", steps))

A choice outlives its widget, which Streamlit forgets whenever it is not drawn. A choice that is not among the options,
such as a step that has not happened yet, stays in the address, and the widget shows its default meanwhile. A default is
not written to the address, unless `pin` asks for that: then it stays when the options change.

Streamlit's own `bind="query-params"` drops a choice in each of these cases.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import streamlit as st
from streamlit.runtime.scriptrunner import get_script_run_ctx

T = TypeVar("T")
WidgetArguments = dict[str, Any]  # `key`, `on_change`, and the value to begin with


def open_page(page: str) -> None:
    """Each page has its own choices. They are read from the address on arrival, and after Back or Forward.

    At other times the session's copy counts: a click can reach the server before the browser has the latest address.
    """
    context, pages = get_script_run_ctx(), st.session_state.setdefault("choices", {})
    if not pages or getattr(context, "is_history_navigation", False):
        pages[page] = _in_address()
    st.session_state["page"] = page


def close_page() -> None:
    """The address changes only now, so that a click and all that it pins are one entry of the browser's history."""
    if _in_address() != _choices():
        st.query_params.from_dict(_choices())


def read(name: str) -> list[str] | None:
    """None if nothing has been chosen, and an empty list if the choice is "none of them"."""
    values = _choices().get(name)
    return None if values is None else [value for value in values if value]


def write(name: str, values: Iterable[object]) -> None:
    write_all({name: values})


def write_all(choices: Mapping[str, Iterable[object]]) -> None:
    """As one entry of the browser's history."""
    _choices().update({name: [str(value) for value in values] or [""] for name, values in choices.items()})
    _show()


def forget(*names: str) -> None:
    for name in names:
        _choices().pop(name, None)
    _show()


def one_of(
    name: str,
    options: Sequence[T],
    default: T | None = None,
    *,
    pin: bool = False,
    resets: Sequence[str] = (),
    labels: Iterable[str] = (),
) -> WidgetArguments:
    """For a select box, or with False and True for a toggle. A new choice forgets those that `resets` names.

    Give the options' `labels` if those can change. A browser reports its choice by the label, so new ones need a new
    field.
    """
    value = options[0] if default is None else default
    if pin and read(name) is None:
        write(name, [value])

    def keep(chosen: T | None) -> None:
        for other in resets:
            _choices().pop(other, None)
        write(name, [] if chosen is None else [chosen])

    value = next(iter(_among(name, options)), value)
    return _arguments(name, value, keep, hash(tuple(labels))) | (
        {"value": value} if isinstance(value, bool) else {"index": options.index(value)}
    )


def some_of(name: str, options: Sequence[T], default: Sequence[T] = ()) -> WidgetArguments:
    """For a multiselect."""
    offered = {str(option) for option in options}
    absent = [value for value in read(name) or [] if value not in offered]
    value = list(default) if read(name) is None else _among(name, options)
    return _arguments(name, value, lambda chosen: write(name, [*chosen, *absent])) | {"default": value}


def typed(name: str) -> WidgetArguments:
    """For a line of text."""
    text = "".join((read(name) or [])[:1])
    return _arguments(name, text, lambda entered: write(name, [entered]) if entered else forget(name)) | {"value": text}


def opened(name: str, options: Sequence[T], default: T) -> WidgetArguments:
    """For tabs, or with False and True for an expander. Unlike a field, these are always told their state."""
    key, value = f"choice-{name}", next(iter(_among(name, options)), default)
    if st.session_state.get(key) != value:  # any assignment wipes a click that came while the page was being drawn
        st.session_state[key] = value
    return {"key": key, "on_change": lambda: write(name, [st.session_state[key]])}


def _among(name: str, options: Sequence[T]) -> list[T]:
    by_text = {str(option): option for option in options}
    return [by_text[text] for text in dict.fromkeys(read(name) or []) if text in by_text]


def _arguments(name: str, value: object, keep: Callable[[Any], None], variant: int = 0) -> WidgetArguments:
    """Where the value has changed without the user, a new key makes a new field that begins with it.

    Assigning it to the old field is not safe on a page that renews itself. Streamlit sends an assignment only once, so
    a busy browser can miss it, and then reports its own value as if the user had chosen that.
    """
    fields: dict[str, tuple[int, object]] = st.session_state.setdefault("fields", {})
    number, shown = fields.get(name, (0, value))
    number += shown != value
    fields[name], key = (number, value), f"choice-{name}-{number}-{variant}"

    def on_change() -> None:
        """Streamlit also calls this when a late browser reports a field that is gone, though nobody has touched it."""
        nonlocal value
        if st.session_state[key] != value:
            value = st.session_state[key]
            fields[name] = number, value
            keep(value)

    return {"key": key, "on_change": on_change}


def _choices() -> dict[str, list[str]]:
    pages: dict[str, dict[str, list[str]]] = st.session_state.setdefault("choices", {})
    return pages.setdefault(st.session_state.get("page", ""), {})


def _in_address() -> dict[str, list[str]]:
    return {name: st.query_params.get_all(name) for name in st.query_params}


def _show() -> None:
    if getattr(get_script_run_ctx(), "fragment_ids_this_run", None):  # a fragment runs alone, and closes no page
        close_page()
