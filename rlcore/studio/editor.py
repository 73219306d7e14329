"""The builder's state: one draft for each browser session, and the widgets through which the user edits it.

The draft is the only copy that counts. A widget starts from the draft's text, and from then on only the user changes
it. When the page itself changes a text, as when a recipe is opened, that field gets a new widget. So nothing can
overwrite what is being typed, and nothing is lost when a widget is not drawn.
"""

from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import streamlit as st

from rlcore.config.keys import is_within
from rlcore.studio.draft import Draft

_OF_THE_MEMORY_TAB = ("gpus", "gpu_gib")  # attributes of the draft; all other widgets are named by a recipe's key


@dataclass
class Editor:
    draft: Draft = field(default_factory=Draft)
    open_sections: set[str] = field(default_factory=set)  # those that a message has opened
    _widgets: dict[str, str] = field(default_factory=dict)  # Streamlit's key for each
    _places: dict[str, list[str]] = field(default_factory=dict)  # by parent

    @classmethod
    def current(cls) -> "Editor":
        """With all that the browser has sent.

        This compares every widget. Callbacks would miss an edit, because a newer event can stop a run before them.
        """
        editor: Editor = st.session_state.setdefault("editor", cls())
        for name, widget in list(editor._widgets.items()):
            if widget not in st.session_state:
                continue
            value = st.session_state[widget]
            if name in _OF_THE_MEMORY_TAB:
                setattr(editor.draft, name, value)
            elif value != editor.draft.text(name):
                editor.draft.type_in(name, value)
        return editor

    @classmethod
    def start(cls, draft: Draft) -> None:
        st.session_state["editor"] = cls(draft)

    def widget(self, name: str) -> dict[str, Any]:
        """The arguments that tie a widget to the draft."""
        value = getattr(self.draft, name) if name in _OF_THE_MEMORY_TAB else self.draft.text(name)
        return {"key": self._widgets.setdefault(name, uuid4().hex), "value": value, "persist_state": "session"}

    def places_in(self, parent: str) -> list[str]:
        """Its blocks, and those that were removed. They keep their places, so that the later ones do not move."""
        self._places[parent] = list(dict.fromkeys([*self._places.get(parent, []), *self.draft.blocks_in(parent)]))
        return self._places[parent]

    def put(self, texts: dict[str, str]) -> None:
        """Fills in fields for the user."""
        for key, text in texts.items():
            self._widgets.pop(key, None)
            self.draft.type_in(key, text)

    def remove(self, block: str) -> None:
        self._widgets = {name: widget for name, widget in self._widgets.items() if not is_within(name, [block])}
        self.draft.remove(block)
