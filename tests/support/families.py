"""A tiny model of each family, with every feature that the family has switched on."""

import copy

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from tests.support import tiny

WINDOW = 7
SHARED = {name: value for name, value in tiny.AWKWARD.items() if "bias" not in name}
_YARN = {"rope_type": "yarn", "rope_theta": 321.0, "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 40}
_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW}
_GEMMA = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 23,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 55.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 777.0, "factor": 3.0},
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_HYBRID = {
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_key_head_dim": 6, "linear_value_head_dim": 10},
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 321.0, "partial_rotary_factor": 0.375},
}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 28, "tie_word_embeddings": False}
_GROUPED = {
    **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 1.7},
    **{"moe_intermediate_size": 20, "n_shared_experts": 2, "first_k_dense_replace": 1, "tie_word_embeddings": False},
}
_LATENT = {
    **{"q_lora_rank": 22, "kv_lora_rank": 18, "qk_nope_head_dim": 14, "qk_rope_head_dim": 6, "v_head_dim": 10},
    **{"num_key_value_heads": 8, "head_dim": 6, "rope_parameters": {**_YARN, "mscale": 1.3, "mscale_all_dim": 0.8}},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
FIELDS = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}, "attention_bias": True},
    "mistral": {"sliding_window": WINDOW, "tie_word_embeddings": False},
    "qwen2": {**_WINDOWS, "max_window_layers": 2, "rope_parameters": _YARN},
    "qwen3": {**_WINDOWS, "max_window_layers": 3, "attention_bias": True, "tie_word_embeddings": False},
    "qwen3_moe": {**_WINDOWS, **_EXPERTS, "tie_word_embeddings": False},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "qwen3_next": {**_HYBRID, **_SHARED_EXPERT, "mlp_only_layers": [3], "linear_conv_kernel_dim": 3},
    "qwen3_5": {**_HYBRID, "attention_bias": True},
    "qwen3_5_moe": {**_HYBRID, **_SHARED_EXPERT},
    "deepseek_v3": {**_GROUPED, **_LATENT},
    "glm4_moe": {**_GROUPED, "attention_bias": True, "use_qk_norm": True, "rope_parameters": _YARN},
}
NAMES = list(FIELDS)
CLASSIFIERS = [name for name in NAMES if name not in ("qwen3_5_moe", "glm4_moe")]  # transformers has none for these


def save_family(folder, family, classifier=False, seed=0, **changes):
    fields = SHARED | FIELDS[family] | changes
    if family == "gemma3":
        fields = {"text_config": fields, "vision_config": _VISION, "mm_tokens_per_image": 4, "eos_token_id": tiny.EOS}
    if family in ("qwen3_5", "qwen3_5_moe"):
        outer = {name: fields[name] for name in ("eos_token_id", "tie_word_embeddings")}
        fields = {"text_config": fields, "vision_config": _QWEN_VISION | {"out_hidden_size": 8}, **outer}
    config = AutoConfig.for_model(family, **copy.deepcopy(fields), **{"num_labels": 1} if classifier else {})
    torch.manual_seed(seed)
    kind = AutoModelForImageTextToText if "text_config" in fields else AutoModelForCausalLM
    model = (AutoModelForSequenceClassification if classifier else kind).from_config(config)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # as in the released models, bf16 could not tell them apart
            bias.normal_(60, 0.1)
    # Gemma scales its embeddings up, and with larger ones its tied head would only repeat the last token.
    norms = 0.0 if "gemma" in family or "linear_num_key_heads" in FIELDS[family] else 1.0  # these add 1 to the weight
    return tiny.save_randomized(model, folder, norms=norms, embeddings=0.05 if "gemma" in family else 0.15)
