"""The recipe builder."""

import re
import tempfile
from pathlib import Path

import streamlit as st

from rlcore.config.compose import shipped_recipes
from rlcore.core.errors import UserError
from rlcore.studio import plain
from rlcore.studio.draft import Draft
from rlcore.studio.form import Form
from rlcore.studio.previews import data_preview, memory_estimate
from rlcore.studio.review import Review, launch_command


def builder_page(runs: Path) -> None:
    st.subheader("Recipe builder")
    left, right = st.columns([3, 2], gap="large")
    with left:
        is_expert = _controls()
    draft: Draft = st.session_state.setdefault("draft", Draft())
    review = Review.of(draft)
    with right, st.container(key="result"):
        _result(review, runs)
    with left:
        Form(draft, review, is_expert).draw()


def _controls() -> bool:
    with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
        views = ["Beginner", "Expert"]
        view = st.segmented_control("View", views, default=views[0], required=True, label_visibility="collapsed")
        st.caption("An empty field has the default, shown in grey.")
    with st.expander("Open an existing recipe"):
        st.selectbox(
            "A shipped recipe, or a file's path",
            shipped_recipes(),
            index=None,
            placeholder="choose, or type a path such as runs/mine/recipe.yaml",
            accept_new_options=True,
            key="to open",
            on_change=lambda: _open(st.session_state["to open"]),
        )
        st.file_uploader("Or upload one", ["yaml", "yml"], key="upload", on_change=_open_upload)
    if refusal := st.session_state.pop("not opened", None):
        plain.problem("Not opened", refusal)
    return view == "Expert"


def _open(recipe: str | None) -> None:
    try:
        if recipe:
            st.session_state["draft"] = Draft.of(recipe)
    except UserError as error:
        st.session_state["not opened"] = str(error)


def _open_upload() -> None:
    if upload := st.session_state["upload"]:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "upload.yaml")).write_bytes(upload.getvalue())
            _open(str(file))


def _result(review: Review, runs: Path) -> None:
    if review.error:
        plain.problem("Not valid yet", review.error.partition("; set it in the recipe")[0])
    else:
        st.success("The recipe is valid.")
    recipe, data, memory = st.tabs(["Recipe", "Data", "Memory"], key="pane", on_change="rerun")
    if recipe.open:
        with recipe:
            _download(review, runs)
    if data.open:
        with data:
            data_preview(review.recipe)
    if memory.open:
        with memory:
            memory_estimate(review.recipe) if not review.error else st.info("The estimate needs a valid recipe.")


def _download(review: Review, runs: Path) -> None:
    st.code(
        review.yaml.removeprefix("{}\n") or "# What differs from the defaults appears here.", "yaml", wrap_lines=True
    )
    if review.left_out:
        st.caption("Left out, since they would have no effect:")
        plain.show("\n".join(f"{key}: {reason}" for key, reason in review.left_out.items()))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name = st.text_input("Name", "mine", key="name", live=True, max_chars=80, persist_state="session")
        # A browser would change these in a download's name, and the command would then miss the file.
        stem = re.sub(r"[^\w -]", "_", re.sub(r"\.ya?ml$", "", name)).strip() or "mine"
        file, is_valid = f"{stem}.yaml", not review.error
        st.download_button("Download", review.yaml, file, "application/yaml", type="primary", disabled=not is_valid)
    if is_valid:
        st.caption("Save it in the folder where the studio runs, and start it there:")
        st.code(launch_command(review.recipe, file, runs), language=None, wrap_lines=True)
