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
    # Streamlit only picks the page, and this script draws it. With a click on another page, the browser sends only the
    # fields that this script has drawn itself. So `page.run()` would lose an edit that the click has ended.
    builder = st.Page(lambda: None, title="Recipe builder", url_path="builder", default=True)
    page = st.navigation([builder, st.Page(lambda: None, title="Runs", url_path="runs")], position="top")
    address.open_page(page.title)
    (builder_page if page is builder else runs_page)(runs)
    address.close_page()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
