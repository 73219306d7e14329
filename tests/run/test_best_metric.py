from unittest.mock import Mock

import pytest

from rlcore.checkpoints.saving import Checkpoints
from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError


def test_a_skipped_evaluation_is_not_taken_for_a_misspelled_metric(tmp_path):
    recipe = load_recipe({"model": {"path": "m"}, "data": {"path": "d"}}, [])
    recipe = recipe.with_values({"checkpoint.best": "eval/t/reward"})
    evaluation = {"eval/t/reward_failures": 8, "eval/t/incomplete": 1}
    checkpoints = Checkpoints(recipe.checkpoint, tmp_path, [], Mock(), Mock(evaluations={0: evaluation}))
    checkpoints.check_best_metric(0)
    evaluation["eval/t/incomplete"] = 0
    with pytest.raises(UserError, match="is not among the evaluation's metrics"):
        checkpoints.check_best_metric(0)
