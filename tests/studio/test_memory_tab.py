import json

import pytest

from tools.shapes import SHAPES

AppTest = pytest.importorskip("streamlit.testing.v1").AppTest  # the environment with vLLM has no studio

PAGE = """
from rlcore.config.load import recipe_to_plan
from rlcore.studio.builder_page import _memory_estimate

_memory_estimate(recipe_to_plan("gsm8k", ["model.path={}"]))
"""


def test_it_shows_the_recipes_own_layout_and_the_overrides_of_one_that_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen2_5_7b"]))
    page = AppTest.from_string(PAGE.format(tmp_path), default_timeout=60).run()
    layouts = page.dataframe[0].value
    assert (list(layouts["layout"]), list(layouts["fits"])) == (["recipe", "1"], ["no", "yes"])
    assert float(page.metric[0].value.split()[0]) > 80 and "optim.offload=true" in page.code[0].value
    page.number_input(key="memory").set_value(16).run()
    assert "no layout fits" in page.text[-1].value and not page.code
