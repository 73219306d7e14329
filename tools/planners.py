"""A planner for a model of which only the config is at hand."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlcore.commands.plan import Planner
from rlcore.config.load import recipe_to_plan
from tools.shapes import SHAPES


def planner_for(model: str | dict[str, Any], recipe: str, overrides: Sequence[str], *lengths: int | None) -> Planner:
    """`model` is a config or the name of a shape, and `lengths` are those that `Planner.of` takes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[model] if isinstance(model, str) else model))
        return Planner.of(recipe_to_plan(recipe, [*overrides, f"model.path={folder}"]), *lengths)
