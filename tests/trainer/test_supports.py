"""Log-probs within the support that the engine recorded: their gradients, and whole runs."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from rlcore.buffer.records import decode_group, encode_group
from rlcore.config.load import load_recipe
from rlcore.core.batch import samples_of
from rlcore.core.errors import UserError
from rlcore.core.support import Support
from rlcore.run.experience import open_store
from rlcore.run.model_files import read_models
from tests.support import oracle
from tests.support.parity import assert_matches_transformers
from tests.support.records import scored_group, trajectory
from tests.support.runs import read_jsonl, train_in_pool, weights_of
from tests.support.tool_task import two_turns
from tests.support.workers import random_groups, setup_for

NARROW = "rollout.top_k=20 rollout.top_p=0.9 rollout.temperature=0.7"


def with_supports(groups):
    """Random ones, which no top-k of the model's would give. Some tokens have none, and so has the first sample."""
    generator = np.random.default_rng(0)

    def filled(sample):
        ids = sample.trajectory.ids
        sizes = generator.choice([0, 1, 2, 7, 20], len(ids)).astype(np.uint16)
        others = [
            generator.permutation(np.delete(np.arange(101), token))[: max(0, size - 1)]
            for token, size in zip(ids, sizes.tolist(), strict=True)
        ]
        support = Support(sizes, np.concatenate(others).astype(np.int32)) if sample.key else None
        reference = generator.normal(-4, 0.5, len(ids)).astype(np.float32)
        return replace(sample, trajectory=replace(sample.trajectory, support=support), reference_logprobs=reference)

    return [replace(group, samples=tuple(map(filled, group.samples))) for group in groups]


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "algorithm.kl_coef=0.3 algorithm.entropy_coef=0.2 train.max_tokens_per_microbatch=1",
        "algorithm.kl_coef=0.3 algorithm.entropy_coef=0.2 parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true",
        "algorithm.kl_coef=0.3 parallel.cp=2 train.max_tokens_per_microbatch=20",
        "algorithm.name=gspo train.recompute=true model.implementation=transformers",
    ],
)
def test_gradients_are_those_of_the_recorded_support(ranks, tiny_model, overrides):
    groups = with_supports(random_groups([(9, [1, 21, 4]), (1, [2, 2, 9]), (14, [16])], masked=0.2))
    assert sum(bool(sample.trajectory.support) for sample in samples_of(groups)) == 6
    assert_matches_transformers(ranks, setup_for(tiny_model, f"{NARROW} {overrides}"), groups)


def test_a_run_of_two_turns_agrees_and_its_store_keeps_the_supports(cpu_ranks, tiny_recipe, tiny_model, tmp_path):
    """At the first step the policy is the reference, so a KL that mixed a support in would not be 0."""
    common = f"{two_turns(tmp_path, tiny_model)} eval.sets={{}}"
    common += f" buffer.store={tmp_path}/a.jsonl train.minibatches=2 algorithm.kl_coef=0.1 algorithm.kl_in=reward"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{common} {NARROW}")
    rows = read_jsonl(run / "metrics.jsonl")
    assert all(1 < row["actor/logprob_error"] < 1.001 and 2 < row["rollout/support_size"] < 20 for row in rows)
    assert abs(rows[0]["actor/kl"]) < 1e-6 < abs(rows[2]["actor/kl"])

    group = decode_group(next(row for row in read_jsonl(tmp_path / "a.jsonl") if "samples" in row))
    drawn = group.samples[0].trajectory
    within, _, full = oracle.logprobs_within_support(oracle.load(tiny_model), group.prompt_ids, drawn, 0.7)
    oracle.assert_close(drawn.logprobs, within.detach().numpy() * drawn.mask, "the engine's log-probs")
    assert ((drawn.support.sizes > 0) == drawn.mask).all() and not drawn.mask.all() and (within - full).max() > 0.1

    whole = f"{common} rollout.temperature=0.7 run.mode=train"  # the recipe no longer has top_k
    assert weights_of(train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "again", whole)) == weights_of(run)


def test_a_store_of_an_earlier_format_is_refused(tiny_recipe, tmp_path):
    recipe = load_recipe(str(tiny_recipe), [f"buffer.store={tmp_path}/old.jsonl"])
    models = read_models(recipe, ("policy",))
    with patch("rlcore.buffer.store.FORMAT_VERSION", 2):
        open_store(recipe, models).create()
    with pytest.raises(UserError, match=r"cannot record the candidate tokens of rollout\.top_k=20"):
        open_store(recipe.with_values({"rollout.top_k": 20}), models)


@pytest.mark.parametrize(
    ("sizes", "others", "fault"),
    [([2], [9], "do not fit"), ([3, 1], [9], "do not fit"), ([2, 1], [4], "leave out the token")],
)
def test_a_damaged_support_is_named(sizes, others, fault):
    group = scored_group(0, [1])
    drawn = trajectory([4, 5])
    sample = replace(group.samples[0], trajectory=replace(drawn, support=Support(np.uint16(sizes), np.int32(others))))
    with pytest.raises(ValueError, match=fault):
        decode_group(json.loads(encode_group(replace(group, samples=(sample,)))))
