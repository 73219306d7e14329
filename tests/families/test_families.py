"""Reading each family's config, as its publisher writes it and as users change it."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlcore.config.schema.models import LoraConfig, ModelConfig, ParallelConfig
from rlcore.core.errors import UserError
from rlcore.families.architecture import text_model_name
from rlcore.families.hf_config import overridden
from rlcore.families.layouts import check_has_experts, check_split, layout_for
from rlcore.families.lora import lora_for
from rlcore.families.registry import read_architecture
from rlcore.families.slice_map import SliceMap
from tests.support import families


def sizes(hidden, ffn, layers, heads, kv_heads, vocab):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (hidden, ffn, layers, heads, kv_heads), strict=True), vocab_size=vocab)


QWEN = {"use_sliding_window": False, "max_window_layers": 21, "rope_theta": 1e6, "rope_scaling": None}
GEMMA = {"head_dim": 256, "sliding_window": 512, "cache_implementation": "hybrid", "attn_logit_softcapping": None}
GEMMA_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GEMMA_4B |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
MOE = {"head_dim": 128, "num_experts": 128, "norm_topk_prob": True, "mlp_only_layers": [], "router_aux_loss_coef": 1e-3}
# Full sizes in the older spelling, with fields left to their defaults.
FULL_SIZE = {
    "mistral": sizes(4096, 14336, 32, 32, 8, 32768) | {"sliding_window": None, "rope_theta": 1e6},
    "qwen2": sizes(896, 4864, 24, 14, 2, 151936) | QWEN | {"sliding_window": 32768, "use_mrope": False},
    "qwen3": sizes(1024, 3072, 28, 16, 8, 151936) | QWEN | {"sliding_window": None, "tie_word_embeddings": True},
    "qwen3_moe": sizes(2048, 6144, 48, 32, 4, 151936) | QWEN | MOE,
    "gemma3_text": sizes(1152, 6912, 26, 4, 1, 262144) | GEMMA | {"sliding_window_pattern": 6},
    "gemma3": {"text_config": GEMMA_4B, "eos_token_id": [1, 106], "mm_tokens_per_image": 256, "vision_config": {}},
}


def read(family, settings=None, **changes):
    return read_architecture(FULL_SIZE[family] | {"model_type": family} | changes, "config.json", settings)


@pytest.mark.parametrize("family", FULL_SIZE)
def test_defaults_are_those_of_transformers(family):
    model, config = read(family), AutoConfig.for_model(family, **json.loads(json.dumps(FULL_SIZE[family])))
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(config.get_text_config())
    assert sum(map(math.prod, SliceMap.of(model).hf_shapes.values())) == decoder.num_parameters()
    text = config.get_text_config()
    assert (model.context, model.norm_eps) == (text.max_position_embeddings, text.rms_norm_eps)
    assert model.padding_id == text.pad_token_id
    for number, (own, layer) in enumerate(zip(model.attention, decoder.model.layers, strict=True)):
        rope = text.rope_parameters[text.layer_types[number]] if "gemma" in family else text.rope_parameters
        assert (own.rope.base, own.rope.slowdown) == (rope["rope_theta"], rope.get("factor", 1))
        assert own.window == getattr(layer.self_attn, "sliding_window", text.sliding_window)
        assert model.softmax_scale == layer.self_attn.scaling


def test_fields_that_change_nothing_in_transformers_are_accepted():
    yarn = {"rope_type": "yarn", "factor": 4.0}
    assert read("qwen3", rope_scaling=yarn | {"attn_factor": 0.9}) == read("qwen3", rope_scaling=yarn)
    assert read("qwen3_moe", qkv_bias=False, use_qk_norm=True, shared_expert_intermediate_size=0) == read("qwen3_moe")
    assert read("mistral", top_k=50, pruned_heads={}, is_encoder_decoder=False, return_dict=True) == read("mistral")


def test_an_absent_window_is_not_a_null_one():
    config = {name: value for name, value in FULL_SIZE["mistral"].items() if name != "sliding_window"}
    assert read_architecture(config | {"model_type": "mistral"}, "").attention[0].window == 4096


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {"model_type": "gpt2"}, "supported: llama, mistral, qwen2, qwen3, qwen3_moe, gemma3_text, gemma3"),
        ("qwen2", {"use_mrope": True}, "use_mrope=True is not supported"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 24}, "need use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "for each of the 28 layers"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4, "mscale": 1}}, "mscale is not supported"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size=8 is not supported"),
        ("mistral", {"add_cross_attention": True}, "unsupported field add_cross_attention"),
        ("qwen3_moe", {"num_experts_per_tok": 200}, "cannot go to 200 of 128 experts"),
        ("mistral", {"layer_types": ["full_attention"]}, "unsupported field layer_types"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0 is not supported"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_theta belongs inside full_attention"),
        ("gemma3", {"text_config": GEMMA_4B | {"new_trick": 1}}, "unsupported field new_trick"),
    ],
)
def test_refused(family, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(family, **changes)


@pytest.mark.parametrize("nesting", ["language_model.model.", "model.language_model.", "model.language_model.model."])
def test_the_text_models_names(nesting):
    assert text_model_name(f"{nesting}norm.weight") == "model.norm.weight"
    assert text_model_name("language_model.lm_head.weight") == text_model_name("lm_head.weight") == "lm_head.weight"


def test_overrides_merge_blocks_and_keep_the_spelling():
    config = {"rope_scaling": {"type": "linear", "factor": 2}, "layers": [1, 2]}
    changed = overridden(config, {"rope_scaling": {"rope_type": "yarn"}, "layers": [3]})
    assert changed == {"rope_scaling": {"type": "yarn", "rope_type": "yarn", "factor": 2}, "layers": [3]}
    with pytest.raises(UserError, match=r"sets rope_parameters, but this config\.json has rope_theta and rope_scaling"):
        overridden(config, {"rope_parameters": {"rope_theta": 5}})
    with pytest.raises(UserError, match=r"sets rope_scaling, but this config\.json has rope_parameters"):
        overridden({"rope_parameters": {"rope_theta": 5}}, {"rope_scaling": {"factor": 2}})


@pytest.mark.parametrize(
    ("body", "message"), [("return None", "must return an Architecture"), ("1 / 0", "line 2, in declare")]
)
def test_a_users_family_that_fails(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def declare(config):\n    {body}\n")
    with pytest.raises(UserError, match=message):
        read("qwen2", ModelConfig(families={"qwen2": f"{tmp_path}/mine.py:declare"}))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["q_proj", "v_prj"], "v_prj matches no linear layer of the decoder's layers; did you mean v_proj?"),
        (["lm_head"], "lm_head matches no linear layer"),
        (["proj"], "proj matches no linear layer"),
        (["mlp.up_proj"], "leaves layer 1 without an adapter"),
    ],
)
def test_lora_targets(targets, message):
    with pytest.raises(UserError, match=re.escape(message)):
        lora_for(LoraConfig(rank=4, targets=targets), read("qwen3_moe", mlp_only_layers=[0]))


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (ParallelConfig(ep=3), "parallel.ep=3 does not divide this model's 128 experts; use 1, 2, 4, 8,"),
        (ParallelConfig(expert_tp=5), "parallel.expert_tp=5 does not divide this model's 768 channels of an expert"),
        (ParallelConfig(pp=8, vpp=7), "parallel.pp=8 x parallel.vpp=7 exceeds this model's 48 layers"),
    ],
)
def test_impossible_layout(parallel, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_split(parallel, read("qwen3_moe"))


def test_experts_turn_sequence_parallelism_on_and_ep_needs_them():
    model, parallel = read("qwen3_moe"), ParallelConfig(tp=2, ep=2)
    assert layout_for(parallel, model, 1).sequence_parallel
    assert not layout_for(parallel, replace(model, experts=None), 1).sequence_parallel
    with pytest.raises(UserError, match=r"parallel\.ep=2 has no effect: this model has no experts"):
        check_has_experts(parallel, read("qwen3"))


def test_every_family_has_a_tiny_model():
    assert set(families.NAMES) == {"llama", *FULL_SIZE}
