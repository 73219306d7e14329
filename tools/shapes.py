"""The configs of some published models and of some small ones, to build random models and to plan without a network."""

from typing import Any

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def llama(*sizes: int, vocab: int, tied: bool = False) -> dict[str, Any]:
    own = {"model_type": "llama", "vocab_size": vocab, "tie_word_embeddings": tied, "max_position_embeddings": 40_960}
    return dict(zip(_FIELDS, sizes, strict=True)) | own | {"eos_token_id": 0}


def qwen3(*sizes: int, tied: bool = False) -> dict[str, Any]:
    return llama(*sizes, vocab=151_936, tied=tied) | {"model_type": "qwen3", "head_dim": 128}


def qwen2(*sizes: int, vocab: int = 151_936, tied: bool = False) -> dict[str, Any]:
    return llama(*sizes, vocab=vocab, tied=tied) | {"model_type": "qwen2", "max_position_embeddings": 32_768}


def gemma3(*sizes: int) -> dict[str, Any]:
    own = {"model_type": "gemma3_text", "head_dim": 256, "query_pre_attn_scalar": 256, "pad_token_id": 0}
    windows = {"sliding_window": 512, "sliding_window_pattern": 6, "max_position_embeddings": 32_768}
    return llama(*sizes, vocab=262_144, tied=True) | own | windows


def with_experts(config: dict[str, Any], count: int, per_token: int, ffn: int) -> dict[str, Any]:
    experts = {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": ffn}
    return config | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def qwen3_5(*sizes: int, value_heads: int, tied: bool = False) -> dict[str, Any]:
    """The text model."""
    own = {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": value_heads}
    return llama(*sizes, vocab=248_320, tied=tied) | own | {"max_position_embeddings": 262_144}


def deepseek(*sizes: int, vocab: int, experts: tuple[int, int, int], dense_layers: int) -> dict[str, Any]:
    """`experts` has their count, those of a token, and the channels of one."""
    own = dict(zip(("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"), experts, strict=True))
    return llama(*sizes, vocab=vocab) | own | {"model_type": "deepseek_v3", "first_k_dense_replace": dense_layers}


_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_MOONLIGHT = _ONE_GROUP | {"q_lora_rank": None, "n_shared_experts": 2, "max_position_embeddings": 8192}
_GLM = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}
_NEXT = {"model_type": "qwen3_next", "vocab_size": 151_936}

SHAPES = {
    "tiny": llama(128, 352, 4, 4, 2, vocab=2048),
    "small": llama(384, 1024, 8, 6, 2, vocab=8192, tied=True),
    "smollm2_135m": llama(576, 1536, 30, 9, 3, vocab=49_152, tied=True),
    "qwen3_600m": qwen3(1024, 3072, 28, 16, 8, tied=True),
    "qwen3_1700m": qwen3(2048, 6144, 28, 16, 8, tied=True),
    "qwen3_4b": qwen3(2560, 9728, 36, 32, 8, tied=True),
    "qwen3_8b": qwen3(4096, 12_288, 36, 32, 8),
    "qwen3_32b": qwen3(5120, 25_600, 64, 64, 8),
    "qwen3_30b_a3b": with_experts(qwen3(2048, 6144, 48, 32, 4), 128, 8, 768),
    "qwen3_235b_a22b": with_experts(qwen3(4096, 12_288, 94, 64, 4), 128, 8, 1536),
    "llama3_8b": llama(4096, 14_336, 32, 32, 8, vocab=128_256),
    "llama3_70b": llama(8192, 28_672, 80, 64, 8, vocab=128_256),
    "qwen2_5_500m": qwen2(896, 4864, 24, 14, 2, tied=True),
    "qwen2_5_1500m": qwen2(1536, 8960, 28, 12, 2, tied=True),
    "qwen2_5_7b": qwen2(3584, 18_944, 28, 28, 4, vocab=152_064),
    "qwen2_5_32b": qwen2(5120, 27_648, 64, 40, 8, vocab=152_064),
    "gemma3_1b": gemma3(1152, 6912, 26, 4, 1),
    "small_qwen3_5": qwen3_5(512, 1792, 12, 4, 1, value_heads=8, tied=True)
    | {"vocab_size": 49_152, "linear_num_key_heads": 8},
    "qwen3_5_27b": qwen3_5(5120, 17_408, 64, 24, 4, value_heads=48),
    "qwen3_5_35b_a3b": with_experts(qwen3_5(2048, 512, 40, 16, 2, value_heads=32), 256, 8, 512)
    | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next_80b_a3b": with_experts(qwen3_5(2048, 5120, 48, 16, 2, value_heads=32), 512, 10, 512) | _NEXT,
    "deepseek_v3": deepseek(7168, 18_432, 61, 128, 128, vocab=129_280, experts=(256, 8, 2048), dense_layers=3),
    "moonlight_16b_a3b": deepseek(2048, 11_264, 27, 16, 16, vocab=163_840, experts=(64, 6, 1408), dense_layers=1)
    | _MOONLIGHT,
    "glm4_5_air": deepseek(4096, 10_944, 46, 96, 8, vocab=151_552, experts=(128, 8, 1408), dense_layers=1) | _GLM,
}

PUBLISHED = {  # the shape of each `model.path`
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2_135m",
    "Qwen/Qwen3-0.6B": "qwen3_600m",
    "Qwen/Qwen3-1.7B": "qwen3_1700m",
    "Qwen/Qwen3-4B": "qwen3_4b",
    "Qwen/Qwen3-8B": "qwen3_8b",
    "Qwen/Qwen3-32B": "qwen3_32b",
    "Qwen/Qwen3-30B-A3B": "qwen3_30b_a3b",
    "Qwen/Qwen3-235B-A22B": "qwen3_235b_a22b",
    "Qwen/Qwen2.5-0.5B-Instruct": "qwen2_5_500m",
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2_5_1500m",
    "Qwen/Qwen2.5-7B-Instruct": "qwen2_5_7b",
    "Qwen/Qwen2.5-32B": "qwen2_5_32b",
    "google/gemma-3-1b-it": "gemma3_1b",
    "Qwen/Qwen3.5-27B": "qwen3_5_27b",
    "Qwen/Qwen3.5-35B-A3B": "qwen3_5_35b_a3b",
    "Qwen/Qwen3-Next-80B-A3B-Instruct": "qwen3_next_80b_a3b",
    "deepseek-ai/DeepSeek-V3": "deepseek_v3",
    "moonshotai/Moonlight-16B-A3B-Instruct": "moonlight_16b_a3b",
    "zai-org/GLM-4.5-Air": "glm4_5_air",
}
