"""Setting a widget from the script."""

import streamlit as st


def set_widget(key: str, value: object) -> None:
    """Assigns only a change, since any assignment wipes what the user has entered while the page was being drawn."""
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
