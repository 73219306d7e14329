"""What the pages share.

Streamlit reads Markdown nearly everywhere but in `st.text` and `st.code`, so text from a recipe, a data set or a run is
shown only through the functions here.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from rlcore.core.errors import UserError
from rlcore.monitor.console import printable

REFRESH_SECONDS = 3  # of whatever follows a live run
_MOST = 20_000  # characters


def show_text(text: str) -> None:
    st.text(printable(text if len(text) <= _MOST else f"{text[:_MOST]}... ({len(text):,} characters)"))


def show_problem(heading: str, message: str) -> None:
    """`heading` is read as Markdown, and `message` is not."""
    with st.container(border=True):
        st.markdown(f":red[**{heading}**]")
        show_text(message)


@contextmanager
def problems_shown(heading: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        show_problem(heading, str(error))
