"""Each loss and its raw gradients equal the formula's on transformers, however the batch is split."""

from dataclasses import replace

import numpy as np
import pytest

from rlcore.core.batch import annotated, samples_of
from tests.support import oracle
from tests.support.cases import in_accept
from tests.support.parity import assert_matches_transformers
from tests.support.workers import random_groups, setup_for

SP = "parallel.sequence_parallel=true"
ALL_THREE = "parallel.tp=2 parallel.pp=2 parallel.dp=2"
LAYOUTS = ["parallel.tp=2", f"parallel.tp=2 parallel.cp=2 {SP}", "parallel.pp=2", ALL_THREE, f"{ALL_THREE} {SP}"]
SPLITS = ["", "parallel.dp=2 train.max_tokens_per_microbatch=1"]
SHAPES = {1: [(9, [1]), (1, [12]), (13, [7]), (6, [22])], 3: [(9, [1, 21, 4]), (1, [2, 2, 9]), (14, [5, 16, 11])]}


def off_policy(folder, shapes, masked=0.2):
    """Everything that a loss reads, each far enough from the model's own outputs to be clipped now and then."""
    model, generator = oracle.load(folder), np.random.default_rng(0)

    def filled(group, sample):
        ids = sample.trajectory.ids
        if hasattr(model, "score"):
            true = oracle.token_values(model, group.prompt_ids, ids)
        else:
            true = oracle.token_logprobs(model, group.prompt_ids, ids)[0]
        old, other, engine = (true.detach().numpy() + generator.normal(0, 0.5, (3, len(ids)))).astype(np.float32)
        trajectory = replace(sample.trajectory, logprobs=engine)
        return replace(
            sample, trajectory=trajectory, old_logprobs=old, reference_logprobs=other, values=old, returns=other
        )

    groups = random_groups(shapes, masked=masked)
    return [replace(group, samples=tuple(filled(group, each) for each in group.samples)) for group in groups]


@pytest.mark.parametrize("split", [in_accept(SPLITS[0]), SPLITS[1]])
@pytest.mark.parametrize(
    "settings",
    [
        "name=grpo kl_coef=0.3",
        "name=grpo kl_coef=0.3 kl_estimator=k1 behave_imp_weight_cap=1.5",
        "name=grpo kl_coef=0.3 kl_estimator=k2 behave_imp_weight_cap=1.5 behave_imp_weight_mode=clamp",
        "name=ppo dual_clip=1.4 entropy_coef=0.2 kl_coef=0.3 behave_imp_weight_cap=2",
        "name=dapo",
        "name=dr_grpo",
        "name=gspo",
        "name=gspo clip_low=0.1 clip_high=0.15 kl_coef=0.3",
        "name=rloo entropy_coef=0.2",
        "name=reinforce_pp aggregation=sequence",
    ],
)
def test_policy_loss(ranks, tiny_model, settings, split):
    overrides = " ".join(f"algorithm.{setting}" for setting in settings.split())
    groups = off_policy(tiny_model, SHAPES[3] + SHAPES[1])
    groups[1].samples[0].trajectory.mask[:] = False  # a sample without a scored token is in no denominator
    assert_matches_transformers(ranks, setup_for(tiny_model, f"{overrides} {split}"), groups)


def test_without_a_cap_only_older_tokens_are_weighted(ranks, tiny_model):
    groups = off_policy(tiny_model, SHAPES[3])
    for sample in samples_of(groups):
        sample.trajectory.logprobs[::5] -= 2  # beyond the cap
    stale = {each.key: np.arange(len(each.trajectory.ids)) < 6 for each in samples_of(groups)}
    assert_matches_transformers(ranks, setup_for(tiny_model, SPLITS[1]), annotated(groups, "stale", stale))


@pytest.mark.parametrize("group_size", [in_accept(1), 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_critic_and_policy_side_by_side(ranks, tiny_model, tiny_classifier, layout, group_size):
    setup = setup_for(
        tiny_model, f"{layout} algorithm.name=ppo algorithm.entropy_coef=0.1 critic.path={tiny_classifier}"
    )
    assert_matches_transformers(ranks, setup, off_policy(tiny_classifier, SHAPES[group_size]), "value")
    assert_matches_transformers(ranks, setup, off_policy(tiny_model, SHAPES[group_size]))


@pytest.mark.parametrize("overrides", [*SPLITS, "critic.value_clip=null train.recompute=true", "parallel.cp=2"])
def test_value_loss(ranks, tiny_model, tiny_classifier, overrides):
    setup = setup_for(tiny_model, f"{overrides} algorithm.name=ppo critic.path={tiny_classifier}")
    assert_matches_transformers(ranks, setup, off_policy(tiny_classifier, SHAPES[3]), "value")


def test_a_critic_with_fewer_samples_than_dp_ranks(ranks, tiny_model, tiny_classifier):
    setup = setup_for(tiny_model, f"{ALL_THREE} {SP} algorithm.name=ppo critic.path={tiny_classifier}")
    assert_matches_transformers(ranks, setup, off_policy(tiny_classifier, [(5, [7])]), "value")


@pytest.mark.parametrize("split", [*SPLITS, f"{ALL_THREE} {SP}"])
def test_sft(ranks, tiny_model, split):
    assert_matches_transformers(ranks, setup_for(tiny_model, split), random_groups(SHAPES[1], masked=0.3), "sft")


@pytest.mark.parametrize("split", [*SPLITS, f"{ALL_THREE} {SP}"])
@pytest.mark.parametrize("shapes", [[(9, [1, 21]), (1, [2, 2]), (14, [16, 5])], [(2, [30, 25])]], ids=["three", "one"])
def test_dpo(ranks, tiny_model, split, shapes):
    pairs = [replace(group, inseparable=True) for group in off_policy(tiny_model, shapes, masked=0)]
    setup = setup_for(tiny_model, f"{split} algorithm.name=dpo algorithm.dpo_beta=0.3")
    assert_matches_transformers(ranks, setup, pairs, "dpo")
