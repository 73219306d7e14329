"""Every causal language model of transformers at a tiny size, and the real distilgpt2, which this downloads."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rlcore.core.errors import UserError
from rlcore.families.registry import read_architecture
from tests.support.any_decoder import (
    FORCED,
    assert_engine_matches,
    assert_trainer_matches,
    draw,
    engine_of,
    save_tiny,
    shared_groups,
)
from tests.support.runs import command, read_jsonl
from tests.support.workers import setup_for

pytestmark = [pytest.mark.accept, pytest.mark.timeout(3600)]
PAGE = Path(__file__).parents[2] / "docs" / "any-decoder.md"
# No tiny model of these can be saved here, so their default config must be refused.
WITHOUT_TINY_MODEL = (
    *("blt", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody", "reformer"),
)


def _outcome(ranks, folder, kind):
    """How the type runs, or its refusal."""
    try:
        if kind in WITHOUT_TINY_MODEL:
            read_architecture({"model_type": kind, "is_decoder": True}, "config.json")
            pytest.fail(f"{kind} is accepted, and has not been compared")
        setup = setup_for(save_tiny(folder, kind), f"{FORCED} train.recompute=true algorithm.entropy_coef=0.01")
    except UserError as refusal:
        assert f"model_type={kind!r}" in str(refusal)
        return "refused", str(refusal)
    # In some types, the gradient of a small tensor is a difference of large terms, and mostly rounding errors.
    gap = assert_trainer_matches(ranks, setup, shared_groups(), least_scale=0.01)
    assert_engine_matches(setup.source)
    assert all(len(reply.ids) for _, reply in draw(engine_of(setup.source, torch.bfloat16)))  # its logits are finite
    model = setup.source.architecture
    return "shared" if model.shares_prefixes else "alone", f"off by {gap:.1e}; {model.description}"


def test_each_causal_language_model_is_right_or_refused(cpu_ranks, tmp_path):
    found = {"shared": set(), "alone": set(), "refused": set(), "wrong": set()}
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            outcome, details = _outcome(cpu_ranks, tmp_path / kind, kind)
        except Exception as error:  # the other types are still worth knowing
            outcome, details = "wrong", repr(error)[-500:]
        found[outcome].add(kind)
        print(kind, outcome, details, flush=True)
        shutil.rmtree(tmp_path / kind, ignore_errors=True)
    assert not found.pop("wrong")
    assert len(found["shared"]) >= 60
    if f"transformers {transformers.__version__}" in (page := PAGE.read_text()):
        for outcome, kinds in found.items():
            section = re.search(rf"(?ms)^### {outcome.title()}\b.*?(?=^#|\Z)", page)[0]
            assert set(re.findall(r"`([\w-]+)`", section)) & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() == kinds


def test_distilgpt2_passes_verify():
    assert subprocess.run(command("verify", "distilbert/distilgpt2", "rollout.engine=builtin")).returncode == 0


def test_distilgpt2_learns_from_a_recipe_alone(tmp_path):
    recipe = tmp_path / "distilgpt2.yaml"
    recipe.write_text(re.search(r"(?s)```yaml\n(.*?)```", PAGE.read_text())[1])
    subprocess.run(command("train", recipe, f"run.dir={tmp_path / 'run'}"), check=True)
    rewards = [
        row["rollout/reward"] for row in read_jsonl(tmp_path / "run" / "metrics.jsonl") if "rollout/reward" in row
    ]
    first, last = sum(rewards[:5]) / 5, sum(rewards[-5:]) / 5
    print(f"the reward rose from {first:.2f} to {last:.2f}")
    assert last > first + 0.4
