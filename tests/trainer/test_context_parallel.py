"""Several ranks share the tokens of each pack, and no log-prob or raw gradient changes."""

import numpy as np
import pytest

from rlcore.core.errors import UserError
from rlcore.core.forest import Forest
from rlcore.families.layouts import check_split
from rlcore.layers.context_parallel import deal_tokens
from tests.support.any_decoder import FORCED, assert_trainer_matches, shared_groups
from tests.support.forests import groups_along, random_paths
from tests.support.parity import assert_matches_transformers
from tests.support.workers import random_groups, setup_for

CP2, SP = "parallel.cp=2", "parallel.sequence_parallel=true"
GROUPS = random_groups([(9, [1, 31, 4]), (1, [2, 2]), (23, [17]), (14, [5, 40, 38, 1])], masked=0.2)


@pytest.mark.parametrize(
    "layout",
    [
        f"{CP2} algorithm.entropy_coef=0.1 algorithm.aggregation=sequence",
        "parallel.cp=3 train.max_tokens_per_microbatch=40",
        "parallel.cp=4 train.recompute=true",
        f"{CP2} parallel.tp=2 parallel.pp=2 {SP}",
        f"{CP2} parallel.pp=2 parallel.vpp=2",
        f"{CP2} parallel.dp=2 train.overlap=true model.fuse=false",
    ],
)
def test_layout(ranks, tiny_model, layout):
    assert_matches_transformers(ranks, setup_for(tiny_model, layout), GROUPS)


def test_fewer_tokens_than_ranks(ranks, tiny_model):
    assert_matches_transformers(ranks, setup_for(tiny_model, "parallel.cp=4 parallel.dp=2"), random_groups([(2, [1])]))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gemma3_text", "parallel.cp=3"),
        ("qwen3_moe", f"{CP2} parallel.ep=2"),
        ("qwen3_5", "parallel.cp=4"),
        ("qwen3_next", f"{CP2} parallel.tp=2 parallel.ep=4 train.recompute=true"),
        ("deepseek_v3", f"{CP2} parallel.tp=2"),
    ],
)
def test_windows_experts_recurrent_layers_and_latents_in_a_deep_forest(ranks, family_model, family, layout):
    groups = groups_along(random_paths(3, 3, longest=60), seed=0)
    assert_matches_transformers(ranks, setup_for(family_model(family), layout), groups)


@pytest.mark.parametrize(
    ("kind", "layout"), [("gpt2", "parallel.cp=3"), ("gpt_oss", f"{CP2} parallel.dp=2 train.recompute=true")]
)
def test_a_transformers_model(ranks, any_model, kind, layout):
    assert_trainer_matches(ranks, setup_for(any_model(kind), f"{FORCED} {layout}"), shared_groups())


@pytest.mark.parametrize("ranks_in_group", [2, 3, 8])
@pytest.mark.parametrize("replies", [[65_000], [30_000, 200, 9_000, 14_000, 700], [2_000] * 16], ids=len)
def test_the_attentions_work_is_balanced(replies, ranks_in_group):
    prompt = np.zeros(1_500, np.int32)
    forest = Forest.of([np.append(prompt, np.full(length, own)) for own, length in enumerate(replies)])
    forest = forest.padded(-len(forest) % ranks_in_group)
    dealt = deal_tokens(forest, ranks_in_group)
    assert np.array_equal(np.sort(dealt, None), np.arange(len(forest))) and (np.diff(dealt) > 0).all()
    for window in (np.inf, 1024):
        work = np.minimum(forest.positions[dealt] + 1, window).sum(1)
        assert work.max() <= 1.02 * work.mean()


def test_models_that_cannot_be_split_are_refused(any_model, family_model):
    for folder, layout, message in [
        (any_model("lfm2"), CP2, "parallel.cp=2 cannot split this model's sequences: its layers carry state"),
        (family_model("qwen3_5"), "parallel.cp=3", "parallel.cp=3 does not divide this model's 4 key heads"),
        (family_model("qwen3_5"), "parallel.cp=4 parallel.tp=2", "on each of 2 TP ranks; use 1 or 2"),
    ]:
        setup = setup_for(folder, layout)
        with pytest.raises(UserError, match=message):
            check_split(setup.recipe.parallel, setup.source.architecture)
