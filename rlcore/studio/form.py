"""The recipe's form, drawn from the schema."""

import json
from dataclasses import dataclass
from typing import Any

import streamlit as st
from omegaconf import OmegaConf

from rlcore.config.compose import SHIPPED, shipped_recipes
from rlcore.config.keys import Entry, allows_null, as_typed, entries_of, is_within, without_null
from rlcore.core.errors import UserError
from rlcore.studio.draft import Draft
from rlcore.studio.review import Review, registry_of
from rlcore.studio.widgets import set_widget, show_problem


@dataclass(frozen=True)
class Form:
    draft: Draft
    review: Review
    is_expert: bool

    def draw(self) -> None:
        for name, entry in entries_of().items():
            if not self._shows(name, entry):
                continue
            title = f"**{name}**: {entry.meaning}" if entry.is_block else f"**{name}**"
            is_open = not self.is_expert or entry.declared.expanded
            with st.expander(title, is_open, key=f"section {name} {self.is_expert}"):
                if entry.is_block:
                    self._block(entries_of(entry.hint), f"{name}.")
                else:
                    self._block({name: entry}, "")

    def _shows(self, key: str, entry: Entry) -> bool:
        """The beginner's view has the basic keys, and whatever differs from its default."""
        if is_within(key, self.review.hidden):
            return False
        if entry.is_block:
            return any(self._shows(f"{key}.{own.name}", own) for own in entries_of(entry.hint).values())
        if entry.named_block:
            return self.is_expert or entry.declared.basic or bool(self.draft.blocks_in(key))
        default = self.review.defaults[key]
        is_inherited = is_within(key, self.draft.blocks) and entry.name != "path"
        is_basic = entry.declared.basic and not is_inherited
        return self.is_expert or is_basic or self.draft.values.get(key, default) != default

    def _block(self, entries: dict[str, Entry], prefix: str) -> None:
        shown = [entry for entry in entries.values() if self._shows(prefix + entry.name, entry)]
        free: list[Any] = []  # the cells that are left in this row
        for entry in (entry for entry in shown if not entry.is_block and not entry.named_block):
            if entry.declared.multiline or entry.declared.names in ("model", "rows"):  # it takes the whole width
                free = []
            elif not free:
                free = [column.container(gap="xsmall") for column in st.columns(2)]
            with free.pop(0) if free else st.container(gap="xsmall"):
                self._field(prefix + entry.name, entry)
                if not self.is_expert:
                    st.caption(entry.meaning)
        for entry in shown:
            if entry.is_block:
                self._block(entries_of(entry.hint), f"{prefix}{entry.name}.")
            elif entry.named_block:
                self._named_blocks(prefix + entry.name, entry)

    def _named_blocks(self, parent: str, entry: Entry) -> None:
        for key in self.draft.blocks_in(parent):
            with st.container(border=True):
                with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
                    st.markdown(f"**{key}**")
                    st.button("Remove", key=f"remove {key}", on_click=self.draft.remove, args=(key,))
                self._block(entries_of(entry.named_block), f"{key}.")
        with (
            st.form(f"new {parent}", clear_on_submit=True, border=False),
            st.container(horizontal=True, vertical_alignment="bottom"),
        ):
            st.text_input(f"Add to {parent}", key=f"name {parent}", placeholder="a name", help=entry.meaning)
            st.form_submit_button("Add", key=f"add {parent}", on_click=self._add, args=(parent,))
        if refusal := st.session_state.pop(f"refusal {parent}", None):
            show_problem("Not added", refusal)

    def _add(self, parent: str) -> None:
        try:
            self.draft.add(parent, st.session_state[f"name {parent}"].strip())
        except UserError as error:
            st.session_state[f"refusal {parent}"] = str(error)

    def _field(self, key: str, entry: Entry) -> None:
        default, widget, is_flag = self.review.defaults[key], f"field {key}", without_null(entry.hint) is bool
        stated = _as_text(self.draft.values[key]) if key in self.draft.values else ""
        common: dict[str, Any] = {"key": widget, "on_change": self._changed, "args": (key,)}
        common["help"] = entry.meaning if self.is_expert else None
        suggestions = _model_presets() if key == "model.path" else registry_of(key)
        if options := [*entry.choices, *suggestions] or ["true", "false"] * is_flag:
            now = stated or (None if key == "model.path" else _as_text(default))
            set_widget(widget, now)
            if allows_null(entry.hint):
                options.insert(0, "null")
            if now and now not in options:
                options.append(now)
            hint = "choose, or type a name or folder"
            st.selectbox(key, options, placeholder=hint, accept_new_options=bool(suggestions), **common)
            return
        # What is being typed stays as it is: `1e-` and `1e-6` must not turn into something else under the cursor.
        if st.session_state.get(f"typed {key}") != (st.session_state.get(widget), stated):
            set_widget(widget, stated)
        shown_default = "" if default is None else _as_text(default)
        if entry.declared.multiline or "\n" in stated:
            st.text_area(key, placeholder=shown_default, height=68, **common)
        else:
            st.text_input(key, placeholder=shown_default, live=True, **common)

    def _changed(self, key: str) -> None:
        text = st.session_state[f"field {key}"] or ""
        self.draft.type_in(key, text)
        st.session_state[f"typed {key}"] = text, _as_text(self.draft.values[key]) if text else ""


def _as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, str) else as_typed(value)


@st.cache_data
def _model_presets() -> list[str]:
    return [OmegaConf.load(SHIPPED / "model" / f"{name}.yaml").path for name in shipped_recipes("model")]
