"""The recipe builder: the form, and beside it the recipe, the data's first rows and the planner's estimate.

The last two may reach the Hub or a database, so each waits until its tab is opened.
"""

import base64
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from uuid import uuid4

import streamlit as st

from rlcore.config.compose import Upload, shipped_recipes
from rlcore.core.errors import UserError
from rlcore.studio.data_tab import data_tab
from rlcore.studio.draft import Draft
from rlcore.studio.editor import Editor
from rlcore.studio.form import Form
from rlcore.studio.review import Review, keys_named, launch_command
from rlcore.studio.widgets import show_problem, show_text

# The page sends this with every run after a click, and the browser saves the file once for each click.
_SAVE = """<script>
if (window.lastDownload !== %(click)s) {
    window.lastDownload = %(click)s;
    Object.assign(document.createElement("a"), {download: %(name)s, href: %(address)s}).click();
}
</script>"""


def builder_page(runs: Path) -> None:
    editor = Editor.current()
    st.subheader("Recipe builder", anchor=False)
    left, right = st.columns([3, 2], gap="large")
    with left:
        is_expert = _controls()
    review = Review.of(editor.draft)
    with right, st.container(key="result"):
        messages = _result(editor, review, runs)
    with left:
        Form(editor, review, is_expert, review.named.union(keys_named(messages, review.defaults))).draw()


def _controls() -> bool:
    with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
        views = ["Beginner", "Expert"]
        view = st.segmented_control(
            "View", views, default=views[0], required=True, label_visibility="collapsed", **_kept("builder view")
        )
        st.caption("An empty field has the default, shown in grey.")
    with st.expander("Open an existing recipe"):
        st.menu_button("Shipped recipes", shipped_recipes(), key="shipped", on_click=_open_named, args=("shipped",))
        with st.form("open", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
            st.text_input("Or a file's path", key="to open", placeholder="such as runs/mine/recipe.yaml")
            st.form_submit_button("Open", on_click=_open_named, args=("to open",))
        uploader = st.session_state.setdefault("uploader", "upload")
        st.file_uploader("Or upload one", ["yaml", "yml"], key=uploader, on_change=_open_upload)
        if opened := st.session_state.get("opened"):
            show_text(f"Opened {opened}")
        elif refusal := st.session_state.get("not opened"):
            show_problem("Not opened", refusal)
    return view == "Expert"


def _kept(key: str) -> dict[str, Any]:
    return {"key": key, "persist_state": "session"}


def _open_named(widget: str) -> None:
    if name := st.session_state[widget].strip():
        _open(name, name)


def _open_upload() -> None:
    if upload := st.session_state[st.session_state["uploader"]]:
        _open(Upload(upload.name, upload.getvalue()), upload.name)
        st.session_state["uploader"] = uuid4().hex  # an empty one, which takes the same file again


def _open(recipe: str | Upload, name: str) -> None:
    try:
        Editor.start(Draft.of(recipe))
        st.session_state["opened"] = name
    except (UserError, OSError) as error:
        st.session_state.update({"opened": None, "not opened": str(error)})


def _result(editor: Editor, review: Review, runs: Path) -> str:
    """Returns the messages of the open tab, so that the form can show the fields that they name."""
    file_name, text = _download(editor.draft, review)  # first, so that no message can move the button during a click
    with st.container():
        _verdict(review)
    recipe, data, memory = st.tabs(["Recipe", "Data", "Memory"], key="pane", on_change="rerun")
    if data.open:
        with data:
            return data_tab(review.recipe)
    if memory.open:
        with memory:
            with st.spinner("Loading the planner"):
                from rlcore.studio.memory_tab import memory_tab  # it imports Megatron, which takes seconds
            return memory_tab(editor, review)
    with recipe:
        st.code("# What differs from the defaults appears here." if text == "{}\n" else text, "yaml", wrap_lines=True)
        st.caption("Save it in the folder where the studio runs, and start it there:")
        st.code(launch_command(review.recipe, file_name, runs), language=None, wrap_lines=True)
    return ""


def _download(draft: Draft, review: Review) -> tuple[str, str]:
    """Returns the file's name and its text.

    Streamlit's own button saves what it was last drawn with, which lacks an edit that the click itself has ended. This
    one sends the click to the server behind that edit, and the run that follows sends the file.
    """
    with st.container(horizontal=True, wrap=False, vertical_alignment="bottom"):
        name = st.text_input("Name", "mine", live=True, max_chars=80, **_kept("name"))
        st.button("Download", type="primary", on_click=lambda: st.session_state.update(download=uuid4().hex))
        # A browser would change these in a download's name, and the command would then miss the file.
        stem = re.sub(r"[^\w -]", "_", re.sub(r"\.ya?ml$", "", name)).strip() or "mine"
        file_name = f"{stem}.yaml"
        text = draft.plan_comment(shlex.quote(file_name)) + review.yaml
        if click := st.session_state.get("download"):
            address = f"data:application/yaml;base64,{base64.b64encode(text.encode()).decode()}"
            values = {"click": click, "name": file_name, "address": address}
            script = _SAVE % {key: json.dumps(value) for key, value in values.items()}
            st.html(script, width="content", unsafe_allow_javascript=True)
    return file_name, text


def _verdict(review: Review) -> None:
    if review.errors:
        show_problem("Not valid yet", "\n".join(f"• {error}" for error in review.errors.values()))
    elif review.doubts:
        st.warning(f"No mistake found, but the studio could not check {_listed(review.doubts)}. `rlcore check` can.")
    else:
        st.success("The recipe is valid.")
    if review.left_out:
        st.caption(f"Left out of the file, as without effect: {_listed(review.left_out)}")


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)
