"""Sphinx's settings. The pages are plain Markdown, so that they also read well in the repository."""

import re
from typing import Any

from rlcore import __version__

project, release = "rlcore", __version__
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme, html_title, html_show_copyright = "furo", "rlcore", False
highlight_language = "text"


def contents(index: str) -> dict[str, list[str]]:
    """For each section of index.md, the pages whose links begin the rows of its table."""
    sections = (section.partition("\n") for section in re.split(r"(?m)^## ", index)[1:])
    return {title: re.findall(r"(?m)^\| \[[^]]+\]\(([\w-]+\.md)\)", text) for title, _, text in sections}


def add_toctrees(_app: Any, page: str, source: list[str]) -> None:
    """The sidebar needs toctrees. They are not in the file, because a forge would show them as blocks of code."""
    if page == "index":
        for title, pages in contents(source[0]).items():
            source[0] += "\n".join(["", "```{toctree}", f":caption: {title}", ":hidden:", "", *pages, "```", ""])


def setup(app: Any) -> None:
    app.connect("source-read", add_toctrees)
