"""Showing text that is not ours. Streamlit reads Markdown nearly everywhere but in `st.text` and `st.code`."""

from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from rlcore.core.errors import UserError
from rlcore.monitor.console import printable

_MOST = 20_000  # characters


def show(text: str) -> None:
    st.text(printable(text if len(text) <= _MOST else f"{text[:_MOST]}... ({len(text):,} characters)"))


def problem(heading: str, message: str) -> None:
    """Only `heading` is ours."""
    with st.container(border=True):
        st.markdown(f":red[**{heading}**]")
        show(message)


@contextmanager
def problems_shown(heading: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problem(heading, str(error))
