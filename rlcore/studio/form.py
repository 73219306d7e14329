"""The recipe's form, drawn from the schema.

Streamlit knows an element by its position, and makes it anew if that changes, which takes the cursor out of it. So a
field or a section that is hidden leaves an empty element in its place, and nothing moves when another one appears.
"""

from dataclasses import dataclass

import streamlit as st

from rlcore.config.keys import Entry, allows_null, entries_of, is_within, without_null
from rlcore.core.errors import UserError
from rlcore.studio.draft import as_text
from rlcore.studio.editor import Editor
from rlcore.studio.lookups import model_presets, registry_of
from rlcore.studio.review import Review
from rlcore.studio.widgets import show_problem, show_text

STYLE = """<style>
[class*="st-key-fields-"] {display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); align-items: start}
div:has(> [class*="st-key-field-wide-"]) {grid-column: span 2}
[class*="st-key-note-"] [data-testid="stText"] * {font-size: .875rem; color: inherit; overflow-wrap: anywhere}
[class*="st-key-note-"] {color: light-dark(#92400e, #fbbf24)}
[class*="st-key-note-error-"] {color: light-dark(#b91c1c, #f87171)}
[class*="st-key-field-"]:has([class*="st-key-note-error-"]) [data-testid$="RootElement"] {
    border-color: light-dark(#b91c1c, #f87171);
}
[class*="st-key-menu-"] button {padding: 0 .7rem}
[class*="st-key-menu-"] button div {gap: 0}
[class*="st-key-menu-"] button [data-testid="stMarkdownContainer"] {position: absolute; clip-path: inset(50%)}
</style>"""


@dataclass(frozen=True)
class Form:
    editor: Editor
    review: Review
    is_expert: bool
    named: set[str]  # the keys that a message on the page names

    def draw(self) -> None:
        st.html(STYLE)
        self.editor.open_sections |= {key.partition(".")[0] for key in self.named}
        for name, entry in entries_of().items():
            if not self._shows(name, entry):
                st.empty()
                continue
            title = f"**{name}**: {entry.meaning}" if entry.is_block else f"**{name}**"
            is_open = not self.is_expert or entry.declared.expanded or name in self.editor.open_sections
            with st.expander(title, is_open, key=f"section {name} {self.is_expert}"):
                if entry.is_block:
                    self._block(entries_of(entry.hint), f"{name}.")
                else:
                    self._block({name: entry}, "")

    def _shows(self, key: str, entry: Entry) -> bool:
        """Both views show a field that has a value, that was edited, or that a message names, even if it is idle."""
        draft = self.editor.draft
        if entry.is_block:
            return any(self._shows(f"{key}.{own.name}", own) for own in entries_of(entry.hint).values())
        if entry.named_block:
            is_in_use = bool(draft.blocks_in(key))
        else:
            default = self.review.defaults[key]
            is_in_use = key in draft.typed or key in self.named or draft.values.get(key, default) != default
        is_inherited = is_within(key, draft.blocks) and entry.name != "path"
        is_offered = self.is_expert or (entry.declared.basic and not is_inherited)
        return is_in_use or (is_offered and not is_within(key, self.review.hidden))

    def _block(self, entries: dict[str, Entry], prefix: str) -> None:
        shown = {name for name, entry in entries.items() if self._shows(prefix + name, entry)}
        fields = [entry for entry in entries.values() if not entry.is_block and not entry.named_block]
        if any(entry.name in shown for entry in fields):
            with st.container(key=f"fields {prefix}{fields[0].name}"):
                for entry in fields:
                    self._field(prefix + entry.name, entry) if entry.name in shown else st.empty()
        else:
            st.empty()
        for entry in (entry for entry in entries.values() if entry not in fields):
            if entry.name not in shown:
                st.empty()
                continue
            with st.container():
                if entry.is_block:
                    self._block(entries_of(entry.hint), f"{prefix}{entry.name}.")
                else:
                    self._named_blocks(prefix + entry.name, entry)

    def _named_blocks(self, parent: str, entry: Entry) -> None:
        blocks = self.editor.draft.blocks_in(parent)
        with st.container() if blocks else st.empty():
            for key in self.editor.places_in(parent) if blocks else ():
                if key not in blocks:
                    st.empty()
                    continue
                with st.container(border=True):
                    with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
                        st.markdown(f"**`{key}`**")
                        st.button("Remove", key=f"remove {key}", on_click=self.editor.remove, args=(key,))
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
            self.editor.draft.add(parent, st.session_state[f"name {parent}"].strip())
        except UserError as error:
            st.session_state[f"refusal {parent}"] = str(error)

    def _field(self, key: str, entry: Entry) -> None:
        is_wide = entry.declared.multiline or entry.declared.names in ("model", "rows")
        with st.container(key=f"field {'wide' if is_wide else 'half'} {key}", gap="xsmall"):
            with st.container(horizontal=True, wrap=False, vertical_alignment="bottom", gap="xsmall"):
                self._text_box(key, entry)
                if options := _options(key, entry):
                    menu = f"menu {key}"
                    st.menu_button(f"Choose {key}", options, key=menu, on_click=self._choose, args=(key, menu))
            self._note(key)
            if not self.is_expert:
                st.caption(entry.meaning)

    def _text_box(self, key: str, entry: Entry) -> None:
        """Every field is one. A select box would drop what is typed into it, unless Enter follows."""
        default, widget = self.review.defaults[key], self.editor.widget(key)
        widget |= {"placeholder": "" if default is None else as_text(default)}
        widget |= {"help": entry.meaning if self.is_expert else None}
        if entry.declared.multiline or "\n" in widget["value"]:
            st.text_area(key, height=68, **widget)
        else:
            st.text_input(key, live=True, autocomplete="off", **widget)

    def _choose(self, key: str, menu: str) -> None:
        self.editor.put({key: st.session_state[menu]})

    def _note(self, key: str) -> None:
        review = self.review
        left_out = key in review.left_out and f"Left out of the file, as it has no effect: {review.left_out[key]}"
        if note := review.errors.get(key) or left_out or review.doubts.get(key):
            with st.container(key=f"note {'error' if key in review.errors else 'remark'} {key}"):
                show_text(note)


def _options(key: str, entry: Entry) -> list[str]:
    closed = list(entry.choices) or ["true", "false"] * (without_null(entry.hint) is bool)
    options = closed or (model_presets() if key == "model.path" else registry_of(key))
    return options + ["null"] * bool(options and allows_null(entry.hint))
