"""The script that Streamlit runs anew at each change on a page."""

import sys
from pathlib import Path

import streamlit as st

from rlcore.studio import address
from rlcore.studio.builder_page import builder_page
from rlcore.studio.runs_page import runs_page

# Less room above the page, and the builder's result stays in sight beside its long form.
_STYLE = """<style>
.stMainBlockContainer {padding-top: 4rem}
div:has(> .st-key-result) {position: sticky; top: 4rem; max-height: calc(100vh - 5rem); overflow-y: auto}
</style>"""


def main(runs: Path) -> None:
    st.set_page_config("rlcore studio", layout="wide")
    st.html(_STYLE)
    pages = [
        st.Page(lambda: builder_page(runs), title="Recipe builder", url_path="builder", default=True),
        st.Page(lambda: runs_page(runs), title="Runs", url_path="runs"),
    ]
    page = st.navigation(pages, position="top")
    address.open_page(page.title)
    page.run()
    address.close_page()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
