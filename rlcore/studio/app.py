"""The script that Streamlit runs anew at each change on a page."""

import sys
from pathlib import Path

import streamlit as st

from rlcore.studio.builder_page import builder_page
from rlcore.studio.runs_page import runs_page


def main(runs: Path) -> None:
    st.set_page_config("rlcore studio", layout="wide")
    pages = [
        st.Page(lambda: builder_page(runs), title="Recipe builder", url_path="builder", default=True),
        st.Page(lambda: runs_page(runs), title="Runs", url_path="runs"),
    ]
    st.navigation(pages, position="top").run()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
