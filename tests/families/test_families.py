"""Reading each family's config, as its publisher writes it and as users change it."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlcore.config.schema.models import LoraConfig, ModelConfig, ParallelConfig
from rlcore.core.errors import UserError
from rlcore.families.architecture import text_model_name
from rlcore.families.deepseek import as_transformers_knows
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
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 1e7}
QWEN3_5 = {"rope_parameters": MROPE, "attn_output_gate": True, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
QWEN3_5_MOE = {name: size for name, size in sizes(2048, None, 40, 16, 2, 248320).items() if size} | QWEN3_5
YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
DEEPSEEK = {"rope_scaling": YARN, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "ep_size": 1, "seq_aux": True}
# Full sizes in the older spelling, with fields left to their defaults.
FULL_SIZE = {
    "mistral": sizes(4096, 14336, 32, 32, 8, 32768) | {"sliding_window": None, "rope_theta": 1e6},
    "qwen2": sizes(896, 4864, 24, 14, 2, 151936) | QWEN | {"sliding_window": 32768, "use_mrope": False},
    "qwen3": sizes(1024, 3072, 28, 16, 8, 151936) | QWEN | {"sliding_window": None, "tie_word_embeddings": True},
    "qwen3_moe": sizes(2048, 6144, 48, 32, 4, 151936) | QWEN | MOE,
    "gemma3_text": sizes(1152, 6912, 26, 4, 1, 262144) | GEMMA | {"sliding_window_pattern": 6},
    "gemma3": {"text_config": GEMMA_4B, "eos_token_id": [1, 106], "mm_tokens_per_image": 256, "vision_config": {}},
    "qwen3_next": sizes(2048, 5120, 48, 16, 2, 151936) | {"rope_theta": 1e7, "use_sliding_window": False},
    "qwen3_5": {"text_config": sizes(5120, 17408, 64, 24, 4, 248320) | QWEN3_5, "vision_config": {}},
    "qwen3_5_moe": {"text_config": QWEN3_5_MOE, "vision_config": {}, "image_token_id": 248056},
    "deepseek_v3": sizes(7168, 18432, 61, 128, 128, 129280) | DEEPSEEK,
    "glm4_moe": sizes(4096, 10944, 46, 96, 8, 151552) | {"head_dim": 128, "num_nextn_predict_layers": 1},
}


def read(family, settings=None, **changes):
    return read_architecture(FULL_SIZE[family] | {"model_type": family} | changes, "config.json", settings)


@pytest.mark.parametrize("family", FULL_SIZE)
def test_defaults_are_those_of_transformers(family):
    model, config = read(family), AutoConfig.for_model(family, **json.loads(json.dumps(FULL_SIZE[family])))
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(config.get_text_config())
    trained = [piece for piece in SliceMap.of(model).whole() if not piece.is_fixed]
    assert sum(piece.numel for piece in trained) == decoder.num_parameters()
    text = config.get_text_config()
    assert (model.context, model.norm_eps) == (text.max_position_embeddings, text.rms_norm_eps)
    assert model.padding_id == text.pad_token_id
    for number, (own, layer) in enumerate(zip(model.attention, decoder.model.layers, strict=True)):
        rope = text.rope_parameters[text.layer_types[number]] if "gemma" in family else text.rope_parameters
        assert (own.rope.base, own.rope.slowdown) == (rope["rope_theta"], rope.get("factor", 1))
        assert own.rope.fraction == rope.get("partial_rotary_factor", 1)
        mixer, feed_forward = model.decoder_layers[number]
        assert hasattr(layer, "linear_attn") == (mixer.layer_type == "linear_attention")
        assert hasattr(layer.mlp, "experts") == bool(feed_forward.experts)
        if hasattr(layer, "self_attn"):
            assert own.window == getattr(layer.self_attn, "sliding_window", getattr(text, "sliding_window", None))
            assert mixer.scale == pytest.approx(layer.self_attn.scaling, rel=1e-12)
        if feed_forward.experts:
            router = layer.mlp.gate
            assert feed_forward.experts_per_token == router.top_k
            assert feed_forward.renormalize == getattr(router, "norm_topk_prob", True)
            if feed_forward.sigmoid:
                assert feed_forward.sigmoid == (router.num_group, router.topk_group, router.routed_scaling_factor)


def test_kimi_is_deepseek_under_another_name():
    kimi = FULL_SIZE["deepseek_v3"] | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "its.Own"}}
    assert read_architecture(kimi, "") == read("deepseek_v3")
    assert as_transformers_knows(kimi) == FULL_SIZE["deepseek_v3"] | {"model_type": "deepseek_v3"}


@pytest.mark.parametrize(
    ("family", "unused", "unknown"),
    [
        ("deepseek_v3", "model.layers.61.eh_proj.weight", "model.layers.62.eh_proj.weight"),
        ("glm4_moe", "model.layers.46.shared_head.norm.weight", "model.layers.4.shared_head.norm.weight"),
        ("qwen3_next", "mtp.fc.weight", "model.visual.pos_embed.weight"),
        ("qwen3_5_moe", "model.visual.pos_embed.weight", "model.language_model.layers.40.input_layernorm.weight"),
        ("qwen3_5", "mtp.layers.0.input_layernorm.weight", "model.language_model.mtp.weight"),
    ],
)
def test_prediction_heads_and_vision_towers_are_left_alone(family, unused, unknown):
    model = read(family)
    assert model.is_unused(model.own_name(unused)) and not model.is_unused(model.own_name(unknown))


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
        ("qwen2", {"use_mrope": True}, "use_mrope=True is not supported"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 24}, "need use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "for each of the 28 layers"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4, "mystery": 1}}, "mystery is not supported"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is not supported"),
        ("glm4_moe", {"partial_rotary_factor": 0.4}, "must give an even part of a head's 128 channels"),
        ("qwen3_next", {"linear_num_value_heads": 24}, "must be a multiple of linear_num_key_heads"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 48}, "must hold linear_attention or full_attention"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax' is not supported"),
        ("deepseek_v3", {"n_group": 7}, "n_group=7 must cut the 256 experts into equal groups"),
        ("deepseek_v3", {"n_group": 128, "topk_group": 2}, "must hold a token's 8 experts"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "needs num_key_value_heads equal to num_attention_heads"),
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
