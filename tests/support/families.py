"""A tiny model of each family, with every feature that the family has switched on."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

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
FIELDS = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}, "attention_bias": True},
    "mistral": {"sliding_window": WINDOW, "tie_word_embeddings": False},
    "qwen2": {**_WINDOWS, "max_window_layers": 2, "rope_parameters": _YARN},
    "qwen3": {**_WINDOWS, "max_window_layers": 3, "attention_bias": True, "tie_word_embeddings": False},
    "qwen3_moe": {**_WINDOWS, **_EXPERTS, "tie_word_embeddings": False},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
}
NAMES = list(FIELDS)


def save_family(folder, family, classifier=False, **changes):
    fields = SHARED | FIELDS[family] | changes
    if family == "gemma3":
        fields = {"text_config": fields, "vision_config": _VISION, "mm_tokens_per_image": 4, "eos_token_id": tiny.EOS}
    config = AutoConfig.for_model(family, **fields, **{"num_labels": 1} if classifier else {})
    torch.manual_seed(0)
    model = (AutoModelForSequenceClassification if classifier else AutoModelForCausalLM).from_config(config)
    # Gemma scales its embeddings up, and with larger ones its tied head would only repeat the last token.
    return tiny.save_randomized(model, folder, **{"norms": 0.0, "embeddings": 0.05} if "gemma" in family else {})
