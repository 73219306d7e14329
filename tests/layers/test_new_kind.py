"""The manual's family with a new kind of layer trains and generates from a user's file, which rlcore does not know."""

import importlib
import pickle
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from rlcore.config.schema.models import ModelConfig, ParallelConfig
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.engine import Sampling
from rlcore.core.errors import UserError
from rlcore.core.user_code import load_function
from rlcore.engines.builtin.batch import Batch
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.generation import DrawnToken, Generation
from rlcore.families import registry
from rlcore.families.layouts import check_split
from tests.support import oracle, tiny
from tests.support.engines import requests, stream, text_of
from tests.support.parity import assert_matches_transformers
from tests.support.runs import assert_in_sync, rlcore
from tests.support.workers import pretrained, random_groups, setup_for

RECURRENT, WIDTH, DECAY = (1, 4), 26, 0.7
SECTION = (Path(__file__).parents[2] / "docs/adding-a-family.md").read_text().partition("## A new kind of layer")[2]
CODE, COMMAND, UNDER_CP = re.findall(r"(?s)```\w*\n(.*?)```", SECTION)


class Reference(torch.nn.Module):
    """The running sum in plain PyTorch, in place of a transformers model's attention."""

    def __init__(self, hidden):
        super().__init__()
        self.in_proj = torch.nn.Linear(hidden, WIDTH, bias=False)
        self.out_proj = torch.nn.Linear(WIDTH, hidden, bias=False)

    def forward(self, hidden_states, **_):
        places = torch.arange(hidden_states.shape[1])
        weights = (DECAY ** (places[:, None] - places).clamp(min=0)).tril()
        return self.out_proj(weights @ self.in_proj(hidden_states)), None


def reference_model(folder=None):
    model = LlamaForCausalLM(LlamaConfig(**tiny.AWKWARD | {"attention_bias": False, "mlp_bias": False}))
    for layer in RECURRENT:
        model.model.layers[layer].self_attn = Reference(model.config.hidden_size)
    if folder:
        assert model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)[0] == ["lm_head.weight"]
    return model


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "running_sum.py").write_text(CODE)
    return ModelConfig(families={"running_sum": f"{tmp_path}/running_sum.py:declare"})


@pytest.fixture
def hybrid(tmp_path, monkeypatch, settings):
    """The folder of a model with two recurrent layers among five. The oracle loads it as plain PyTorch."""
    torch.manual_seed(0)
    folder = tiny.save_randomized(reference_model(), tmp_path / "my-hybrid")
    types = ["linear_attention" if layer in RECURRENT else "full_attention" for layer in range(5)]
    # The tests' helpers read a model without a recipe.
    declare = partial(registry._declared_by_user, "model.families.running_sum", settings.families["running_sum"])
    monkeypatch.setitem(registry._FAMILIES, "running_sum", declare)
    monkeypatch.setattr(oracle, "load", reference_model)
    return tiny.edit_config(folder, model_type="running_sum", layer_types=types, sum_width=WIDTH, sum_decay=DECAY)


def test_the_manuals_command_trains_it(hybrid, tiny_recipe, tmp_path, monkeypatch):
    shutil.copy(tiny_recipe, tmp_path / "mine.yaml")
    rlcore(*COMMAND.split()[1:], "eval.sets={}", "run.dir=run", ranks=4, cwd=tmp_path)
    monkeypatch.setattr("tests.support.runs.load", reference_model)
    assert_in_sync(tmp_path / "run", hybrid)


@pytest.mark.parametrize(
    "layout", ["", "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true train.recompute=true"]
)
def test_its_gradients(ranks, hybrid, layout):
    groups = random_groups([(9, [1, 31, 4]), (3, [2, 12]), (23, [17])])
    assert_matches_transformers(ranks, setup_for(hybrid, layout), groups)


def test_it_takes_context_parallelism_only_with_the_manuals_change(ranks, hybrid, tmp_path):
    with pytest.raises(UserError, match="its RunningSum layers do not declare `splits_context`"):
        check_split(ParallelConfig(cp=2), pretrained(hybrid).architecture)
    changed = re.sub(r"( +)return self.out_proj.*\n", lambda line: textwrap.indent(UNDER_CP, line[1]), CODE)
    (file := tmp_path / "with_cp.py").write_text(f"{changed}\nRunningSum.splits_context = True\n")
    with patch.dict(registry._FAMILIES, running_sum=partial(registry._declared_by_user, "", f"{file}:declare")):
        setup = setup_for(hybrid, "parallel.cp=2")
    check_split(setup.recipe.parallel, setup.source.architecture)
    assert_matches_transformers(ranks, setup, random_groups([(9, [1, 31, 4]), (3, [2, 12])]))


def test_a_rank_gets_its_class_as_the_file_was_when_the_run_began(hybrid, tmp_path):
    """The family is read twice, as for a critic, and the same file is also loaded for another function."""
    file = tmp_path / "running_sum.py"
    setup = replace(setup_for(hybrid, "algorithm.name=ppo"), code=CodeSnapshot.of([str(file)]))
    load_function(f"{file}:declare", "algorithm.loss")
    sent, first = pickle.dumps(setup), type(setup.source.architecture.mixers[1])
    file.unlink()
    del sys.modules[first.__module__]  # as on a rank
    mixer = pickle.loads(sent).sources["critic"].architecture.mixers[4]
    assert type(mixer) is not first and mixer.decay == DECAY


def test_a_node_that_lacks_what_the_file_imports_is_named(hybrid, tmp_path):
    (tmp_path / "running_sum.py").write_text(f"import my_decay\n{CODE}")
    (tmp_path / "my_decay.py").touch()
    setup = setup_for(hybrid)
    sent = pickle.dumps(setup)
    (tmp_path / "my_decay.py").unlink()
    del sys.modules["my_decay"], sys.modules[type(setup.source.architecture.mixers[1]).__module__]
    importlib.invalidate_caches()
    with pytest.raises(UserError, match=r"(?s)the node .* cannot import .*running_sum\.py.*No module named 'my_decay'"):
        pickle.loads(sent)


@torch.no_grad()
def test_its_state_follows_sequences_that_join_and_leave(hybrid):
    decoder = Decoder(pretrained(hybrid).architecture, 101, torch.float32, torch.device("cpu"))
    decoder.load(stream(hybrid))
    batch, model = Batch(decoder), oracle.load(hybrid)
    waiting = [Generation(request) for request in requests(Sampling(40, 1.0), lengths=(5, 33, 1), siblings=2)]
    for step in range(14):
        joining = [waiting.pop(0)] if waiting and step % 2 == 0 else []
        logits = batch.advance(joining)
        for sequence, own in zip(batch.running, logits, strict=True):
            ids = torch.tensor([[*sequence.request.prompt_ids, *sequence.ids]], dtype=torch.int64)
            oracle.assert_close(own.numpy(), model(ids).logits[0, -1], f"step {step}")
            sequence.append(DrawnToken(10 + step + sequence.request.id, 0.0), 0, text_of)
        batch.remove(lambda sequence: len(sequence.ids) == 7, next_up=None)


@torch.no_grad()
def test_its_state_follows_prompts_and_replies_that_branch(hybrid):
    decoder = Decoder(pretrained(hybrid).architecture, 101, torch.float32, torch.device("cpu"))
    decoder.load(stream(hybrid))
    batch, model, (first,) = Batch(decoder), oracle.load(hybrid), requests(Sampling(40, 1.0), [20], siblings=1)
    prompts = [first.prompt_ids[own] for own in (slice(None), slice(None), slice(9), [0, 1, 2, 7], slice(12))]
    waiting = [Generation(replace(first, id=number, prompt_ids=ids)) for number, ids in enumerate(prompts)]
    for step, joining in enumerate([waiting[:4], [], waiting[4:], [], []]):
        for own, sequence in zip(batch.advance(joining), batch.running, strict=True):
            ids = torch.tensor([[*sequence.request.prompt_ids, *sequence.ids]], dtype=torch.int64)
            oracle.assert_close(own.numpy(), model(ids).logits[0, -1], f"step {step}")
            sequence.append(
                DrawnToken(10 + step // 2 * sequence.request.id, 0.0), 0, text_of
            )  # the first two part at step 2


def test_its_cost_and_its_demands(hybrid):
    source = pretrained(hybrid)
    model, usual = source.architecture, replace(source.architecture, mixers={})
    assert model.kv_bytes(4) * 5 == usual.kv_bytes(4) * 3
    assert (model.recurrent_bytes(), usual.recurrent_bytes()) == (2 * 4 * WIDTH, 0)
    assert model.forward_flops(0, 100, 0) * 5 == usual.forward_flops(0, 100, 0) * 3
    assert model.shrunk_config(source.config, 2)["layer_types"] == ["full_attention", "linear_attention"]
    with pytest.raises(UserError, match=r"parallel\.tp=4 does not divide this model's 26 summed channels; use 1 or 2"):
        check_split(ParallelConfig(tp=4), replace(model, kv_heads=4))


def test_a_family_that_misplaces_a_sublayer_is_refused(hybrid, tmp_path):
    (tmp_path / "running_sum.py").write_text(CODE.replace("mixers=", "feed_forwards="))
    with pytest.raises(UserError, match="feed_forwards must map layers from 0 to 4 to a FeedForward each"):
        pretrained(hybrid)


def test_describing_a_model_loads_no_training_code(hybrid, tmp_path):
    program = """
import json, sys
from rlcore.config.schema.models import ModelConfig
from rlcore.families.registry import read_architecture
from rlcore.families.slice_map import SliceMap
sizes = ["hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_hidden_layers"]
model = read_architecture(dict.fromkeys(sizes, 4) | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "")
assert SliceMap.of(model).whole() and model.forward_flops(1, 1, 1) and model.kv_bytes(2)
own = ModelConfig(families={"running_sum": "running_sum.py:declare"})
assert SliceMap.of(read_architecture(json.load(open("my-hybrid/config.json")), "", own)).whole()
print([name for name in sys.modules if name.startswith("megatron") or name.endswith((".training", ".decoding"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=tmp_path).strip() == "[]"
