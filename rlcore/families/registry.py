"""From a config.json to the architecture that its family declares."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlcore.config.schema.models import ModelConfig
from rlcore.core.errors import UserError, suggest
from rlcore.core.user_code import load_function_with_classes, users_traceback
from rlcore.families import deepseek, gemma3, llama, qwen, qwen3_next
from rlcore.families.any_decoder.architecture import AnyDecoder
from rlcore.families.any_decoder.reading import read_any_decoder
from rlcore.families.architecture import Architecture
from rlcore.families.hf_config import ConfigFields
from rlcore.families.quantization import check_quantization
from rlcore.layers.kind import FeedForward, Mixer

_FAMILIES: dict[str, Callable[[ConfigFields], Architecture]] = {
    "llama": llama.declare_llama,
    "mistral": llama.declare_mistral,
    "qwen2": qwen.declare_qwen2,
    "qwen3": qwen.declare_qwen3,
    "qwen3_moe": qwen.declare_qwen3_moe,
    "qwen3_next": qwen3_next.declare_qwen3_next,
    "qwen3_5_text": qwen3_next.declare_qwen3_5,
    "qwen3_5_moe_text": qwen3_next.declare_qwen3_5_moe,
    "qwen3_5": qwen3_next.declare_multimodal,
    "qwen3_5_moe": qwen3_next.declare_multimodal,
    "deepseek_v3": deepseek.declare_deepseek_v3,
    "kimi_k2": deepseek.declare_deepseek_v3,
    "glm4_moe": deepseek.declare_glm4_moe,
    "gemma3_text": gemma3.declare,
    "gemma3": gemma3.declare_multimodal,
}

# None of these changes what the policy computes. Dropout is always off: the engine samples without it.
_IRRELEVANT = (
    *("_name_or_path", "_attn_implementation_autoset", "transformers_version", "transformers.js_config", "auto_map"),
    *("dtype", "torch_dtype", "initializer_range", "attention_dropout", "use_cache", "gradient_checkpointing"),
    *("bos_token_id", "eos_token_id", "unsloth_version", "unsloth_fixed"),
    # A config that was saved in full also has transformers' settings for its outputs and for generation.
    *("return_dict", "output_hidden_states", "output_attentions", "torchscript", "use_bfloat16", "tf_legacy_loss"),
    *("chunk_size_feed_forward", "is_decoder", "id2label", "label2id", "finetuning_task", "problem_type", "prefix"),
    *("tokenizer_class", "task_specific_params", "sep_token_id", "decoder_start_token_id", "max_length", "min_length"),
    *("do_sample", "early_stopping", "num_beams", "num_beam_groups", "diversity_penalty", "temperature", "top_k"),
    *("top_p", "typical_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("encoder_no_repeat_ngram_size", "num_return_sequences", "output_scores", "return_dict_in_generate"),
    *("forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
# A config that was saved in full has these too. With any other value, it would describe another kind of model.
_OF_A_PLAIN_DECODER = dict.fromkeys(["is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"], False)
_WITHOUT_A_FAMILY = "; model.implementation=transformers trains transformers' own module instead, without TP or PP"
_CLASSIFIER_FIELDS = ("id2label", "label2id", "num_labels", "problem_type")


def read_architecture(config: dict[str, Any], where: str, settings: ModelConfig | None = None) -> Architecture:
    """`where` names the file in messages. `settings` has the user's families, and the fields they vouch for."""
    settings = settings or ModelConfig()
    family, families = ConfigFields(config, where).take("model_type", str), _FAMILIES | settings.families
    architecture: Architecture
    if family in families and settings.implementation != "transformers":
        architecture = _read_with_family(config, where, settings)
    elif settings.implementation == "family":
        raise UserError(
            f"{where}: model.implementation=family, but no family describes model_type={family!r}; the families are "
            f"{', '.join(families)}; model.families adds your own"
        )
    else:
        architecture = read_any_decoder(config, where, settings.config_overrides)
    check_quantization(config, where)
    return architecture


def _read_with_family(config: dict[str, Any], where: str, settings: ModelConfig) -> Architecture:
    fields = ConfigFields(config, where)
    family, ignored = fields.take("model_type", str), settings.ignore_config_fields
    if family in settings.families:
        architecture = _declared_by_user(f"model.families.{family}", settings.families[family], fields)
    else:
        try:
            architecture = _FAMILIES[family](fields)
        except UserError as error:
            is_a_feature = "not supported" in str(error) and settings.implementation == "auto"
            raise UserError(f"{error}{_WITHOUT_A_FAMILY if is_a_feature else ''}") from None
    plain = [name for name, value in {**_OF_A_PLAIN_DECODER, "pruned_heads": {}}.items() if config.get(name) == value]
    fields.ignore([*_IRRELEVANT, "quantization_config", *plain, *ignored])
    if misspelt := [name for name in fields.unread() if name in settings.config_overrides]:
        name = misspelt[0]
        advice = (
            "the text model's fields are under text_config"
            if architecture.text_config
            else suggest(name, config.keys() - {name})
        )
        raise UserError(f"model.config_overrides.{name} is not a field of {family}; {advice}")
    if unknown := fields.unread():
        raise UserError(
            f"{where}: unsupported field {', '.join(unknown)}; if it does not change what the model computes, "
            f"add 'model.ignore_config_fields=[{', '.join([*ignored, *unknown])}]'"
        )
    _check(architecture, where)
    return architecture


def _declared_by_user(key: str, reference: str, fields: ConfigFields) -> Architecture:
    declare = load_function_with_classes(reference, key)
    try:
        architecture = declare(fields)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{key} failed:\n{users_traceback(error)}") from None
    if not isinstance(architecture, Architecture):
        raise UserError(f"{key} must return an Architecture, not {type(architecture).__name__}")
    return architecture


def _check(model: Architecture, where: str) -> None:
    for name, kind, given in [("mixers", Mixer, model.mixers), ("feed_forwards", FeedForward, model.feed_forwards)]:
        if not all(layer in range(model.layers) and isinstance(each, kind) for layer, each in given.items()):
            raise UserError(f"{where}: {name} must map layers from 0 to {model.layers - 1} to a {kind.__name__} each")
    if model.heads % model.kv_heads:
        raise UserError(f"{where}: num_attention_heads must be a multiple of num_key_value_heads")
    if model.experts and model.experts.per_token > model.experts.count:
        raise UserError(f"{where}: a token cannot go to {model.experts.per_token} of {model.experts.count} experts")
    if model.experts and (model.mlp_bias or model.output_norms):
        raise UserError(f"{where}: a model with experts cannot have MLP biases or output norms")


def is_classifier(config: dict[str, Any]) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and any(str(name).endswith("ForSequenceClassification") for name in names)


def read_scalar_architecture(config: dict[str, Any], where: str, settings: ModelConfig | None = None) -> Architecture:
    """Any family's decoder with a head of one output, for a critic or a reward model.

    A sequence classifier keeps its head. A language model's head is dropped, and a new one starts at 0.
    """
    has_head = is_classifier(config)
    decoder = {name: value for name, value in config.items() if name not in _CLASSIFIER_FIELDS}
    if has_head:
        labels = config.get("num_labels") or len(config.get("id2label") or range(2))  # the format's default is 2
        if labels != 1:
            raise UserError(f"{where} describes a classifier with {labels} labels; a score needs num_labels=1")
        del decoder["architectures"]
    model = read_architecture(decoder, where, settings)
    if isinstance(model, AnyDecoder) and not model.findings.takes_value_head:
        raise UserError(f"{where}: {model.class_name} cannot take a value head: its own head has several layers")
    unused = (*model.unused_tensors, f"{model.names.head}.weight")
    return replace(model, head="score" if has_head else "new score", tied=False, unused_tensors=unused)
