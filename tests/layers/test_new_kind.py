"""A family with a new kind of layer trains and generates, and nothing in rlcore knows about either."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rlcore.config.schema.models import ParallelConfig
from rlcore.core.engine import Sampling
from rlcore.core.errors import UserError
from rlcore.engines.builtin.batch import Batch
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.generation import Generation
from rlcore.families import registry
from rlcore.families.layouts import check_split
from tests.support import oracle, running_sum, tiny
from tests.support.engines import requests, stream, text_of
from tests.support.parity import assert_matches_transformers
from tests.support.workers import pretrained, random_groups, setup_for

RECURRENT = (1, 4)


@pytest.fixture
def hybrid(tmp_path, monkeypatch):
    """The folder of a model with two recurrent layers among five. The oracle loads it as plain PyTorch."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**tiny.AWKWARD | {"attention_bias": False, "mlp_bias": False}))
    for layer in RECURRENT:
        model.model.layers[layer].self_attn = running_sum.Reference(model.config.hidden_size)
    types = ["linear_attention" if layer in RECURRENT else "full_attention" for layer in range(5)]
    monkeypatch.setitem(registry._FAMILIES, "running_sum", running_sum.declare)
    monkeypatch.setattr(oracle, "load", lambda _: model)
    return tiny.edit_config(tiny.save_randomized(model, tmp_path), model_type="running_sum", layer_types=types)


@pytest.mark.parametrize(
    "layout", ["", "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true train.recompute=true"]
)
def test_its_gradients(ranks, hybrid, layout):
    groups = random_groups([(9, [1, 31, 4]), (3, [2, 12]), (23, [17])])
    assert_matches_transformers(ranks, setup_for(hybrid, layout), groups)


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
            sequence.append(10 + step + sequence.request.id, 0.0, 0, text_of)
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
            sequence.append(10 + step // 2 * sequence.request.id, 0.0, 0, text_of)  # the first two part at step 2


def test_its_cost_and_its_demands(hybrid):
    source = pretrained(hybrid)
    model, usual = source.architecture, replace(source.architecture, mixers={})
    assert model.kv_bytes(4) * 5 == usual.kv_bytes(4) * 3
    assert (model.recurrent_bytes(), usual.recurrent_bytes()) == (2 * 4 * running_sum.WIDTH, 0)
    assert model.forward_flops(0, 100, 0) * 5 == usual.forward_flops(0, 100, 0) * 3
    assert model.shrunk_config(source.config, 2)["layer_types"] == ["full_attention", "linear_attention"]
    with pytest.raises(UserError, match=r"parallel\.tp=4 does not divide this model's 26 summed channels; use 1 or 2"):
        check_split(ParallelConfig(tp=4), replace(model, kv_heads=4))


def test_a_family_that_misplaces_a_sublayer_is_refused(hybrid, monkeypatch):
    def declare(config):
        model = running_sum.declare(config)
        return replace(model, feed_forwards=model.mixers)

    monkeypatch.setitem(registry._FAMILIES, "running_sum", declare)
    with pytest.raises(UserError, match="feed_forwards must map layers from 0 to 4 to a FeedForward each"):
        pretrained(hybrid)


def test_describing_a_model_loads_no_training_code():
    program = """
import sys
from rlcore.families.registry import read_architecture
from rlcore.families.slice_map import SliceMap
sizes = ["hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_hidden_layers"]
model = read_architecture(dict.fromkeys(sizes, 4) | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "")
assert SliceMap.of(model).whole() and model.forward_flops(1, 1, 1) and model.kv_bytes(2)
print([name for name in sys.modules if name.startswith("megatron") or name.endswith((".training", ".decoding"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
