"""The Llama family: Llama 2 and 3.x, SmolLM2, TinyLlama and others with `model_type: llama`."""

from rlcore.families import architecture as keys
from rlcore.families.architecture import Architecture, TensorRule
from rlcore.families.hf_config import ConfigFields
from rlcore.families.rope import read_rope

LAYER = "model.layers.{layer}."


def declare(config: ConfigFields) -> Architecture:
    # The defaults are those of the format: older checkpoints leave these fields out.
    hidden, ffn = config.take("hidden_size", int), config.take("intermediate_size", int)
    vocab, context = config.take("vocab_size", int), config.take("max_position_embeddings", int, 2048)
    heads = config.take("num_attention_heads", int)
    kv_heads, head_dim = config.take("num_key_value_heads", int, heads), config.take("head_dim", int, hidden // heads)
    attention_bias, mlp_bias = config.take("attention_bias", bool, False), config.take("mlp_bias", bool, False)
    tied = config.take("tie_word_embeddings", bool, False)
    config.require("architectures", ["LlamaForCausalLM"])
    config.require("hidden_act", "silu")
    config.require("rope_interleaved", False)
    config.ignore(["pretraining_tp", "is_llama_config"])

    q, kv = heads * head_dim, kv_heads * head_dim
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    tensors = [
        TensorRule(keys.EMBEDDING, {"model.embed_tokens.weight": (vocab, hidden)}, "vocabulary"),
        TensorRule(f"{keys.QKV}.layer_norm_weight", {LAYER + "input_layernorm.weight": (hidden,)}, "replicated"),
        *_column_parallel(keys.QKV, qkv, hidden, attention_bias, interleave=kv_heads),
        *_row_parallel(keys.ATTENTION_OUT, "self_attn.o_proj", hidden, q, attention_bias),
        TensorRule(
            f"{keys.GATE_UP}.layer_norm_weight", {LAYER + "post_attention_layernorm.weight": (hidden,)}, "replicated"
        ),
        *_column_parallel(keys.GATE_UP, {"mlp.gate_proj": ffn, "mlp.up_proj": ffn}, hidden, mlp_bias),
        *_row_parallel(keys.DOWN, "mlp.down_proj", hidden, ffn, mlp_bias),
        TensorRule(keys.FINAL_NORM, {"model.norm.weight": (hidden,)}, "replicated"),
    ]
    if not tied:
        tensors.append(TensorRule(keys.OUTPUT, {"lm_head.weight": (vocab, hidden)}, "vocabulary"))
    return Architecture(
        layers=config.take("num_hidden_layers", int),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=ffn,
        vocab=vocab,
        context=context,
        norm_eps=config.take("rms_norm_eps", float, 1e-6),
        rope=read_rope(config, default_base=10_000.0, context=context),
        attention_bias=attention_bias,
        mlp_bias=mlp_bias,
        tied=tied,
        padding_id=config.take_token_id("pad_token_id", vocab),
        tensors=tuple(tensors),
        unused_tensors=("*.rotary_emb.inv_freq",),
    )


def _column_parallel(
    key: str, outputs: dict[str, int], inputs: int, bias: bool, interleave: int = 1
) -> list[TensorRule]:
    rules = []
    for part, columns in {"weight": (inputs,), "bias": ()}.items():
        sources = {f"{LAYER}{name}.{part}": (rows, *columns) for name, rows in outputs.items()}
        rules.append(TensorRule(f"{key}.{part}", sources, "rows", interleave))
    return rules if bias else rules[:1]


def _row_parallel(key: str, name: str, outputs: int, inputs: int, bias: bool) -> list[TensorRule]:
    rules = [
        TensorRule(f"{key}.weight", {f"{LAYER}{name}.weight": (outputs, inputs)}, "columns"),
        TensorRule(f"{key}.bias", {f"{LAYER}{name}.bias": (outputs,)}, "replicated"),
    ]
    return rules if bias else rules[:1]
