"""Draws a group's cards in the browser.

Streamlit's own text elements strip white space and cannot mark a part of a text. So this is a component. It gets the
texts as data and puts them into text nodes, where nothing can be taken for HTML or Markdown.
"""

from pathlib import Path

import streamlit as st

from rlcore.studio.sample_cards import Card

_component = st.components.v2.component(
    "sample_view",
    html='<div class="cards"></div>',
    css=Path(__file__).with_suffix(".css").read_text(encoding="utf-8"),
    js=Path(__file__).with_suffix(".js").read_text(encoding="utf-8"),
)


def show_cards(cards: list[Card], identity: str) -> None:
    """As long as `identity` stays the same, the cards are not drawn again, and keep their scrolling and selection."""
    _component(data={"cards": cards, "identity": identity}, key="samples")
