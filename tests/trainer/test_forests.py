"""A pack computes each shared prefix once, at any depth. The oracle runs path by path."""

import pytest

from rlcore.core.batch import forest_of
from tests.support.cases import in_accept
from tests.support.forests import depth_of, groups_along, random_paths
from tests.support.parity import assert_matches_transformers
from tests.support.workers import setup_for

SPLIT = "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true"


@pytest.mark.parametrize("layout", ["", SPLIT], ids=["one rank", "TP2 x PP2"])
@pytest.mark.parametrize("has_window", [False, True], ids=["no window", "window"])
@pytest.mark.parametrize("depth", [1, in_accept(2), in_accept(3), in_accept(4), 5])
def test_a_random_forest(ranks, tiny_model, family_model, has_window, layout, depth):
    groups = groups_along(random_paths(depth, depth), seed=depth)
    assert depth_of(forest_of(groups)) == depth
    setup = setup_for(family_model("qwen3") if has_window else tiny_model, layout)
    assert any(layer.window for layer in setup.source.architecture.attention) == has_window
    assert_matches_transformers(ranks, setup, groups)


@pytest.mark.parametrize("settings", ["", "train.recompute=true model.fuse=false"])
def test_with_experts(ranks, family_model, settings):
    groups = groups_along(random_paths(0, 4), seed=0)
    assert_matches_transformers(ranks, setup_for(family_model("qwen3_moe"), settings), groups)


@pytest.mark.parametrize(("depth", "longest", "layout"), [(5, 3, ""), (3, 90, f"{SPLIT} train.recompute=true")])
def test_branches_go_on_from_their_parents_recurrent_state(ranks, family_model, depth, longest, layout):
    """The short segments end within the convolution's reach, and the long ones take several chunks."""
    groups = groups_along(random_paths(depth, depth, longest=longest), seed=0)
    assert depth_of(forest_of(groups)) == depth
    assert_matches_transformers(ranks, setup_for(family_model("qwen3_5"), layout), groups)
