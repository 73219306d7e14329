"""What the builder sends to the browser."""

import pytest

AppTest = pytest.importorskip("streamlit.testing.v1").AppTest  # the environment with vLLM has no studio

PAGE = """
from pathlib import Path
from rlcore.studio.builder_page import builder_page
builder_page(Path("runs"))
"""


def overwritten(page):
    return {widget.label for widget in [*page.text_input, *page.text_area, *page.selectbox] if widget.proto.set_value}


def test_a_change_leaves_the_other_fields_to_the_user():
    page = AppTest.from_string(PAGE, default_timeout=60).run()
    page.text_input("field train.steps").input("7").run()
    assert "steps: 7" in page.code[0].value and overwritten(page) == set()


def test_opening_a_recipe_replaces_what_was_typed():
    page = AppTest.from_string(PAGE, default_timeout=60).run()
    page.text_input("field data.path").input("mine.csv").run()
    page.selectbox("to open").select("quickstart").run()
    assert "data.path" in overwritten(page) and page.text_input("field data.path").value == "builtin:ages-train"
