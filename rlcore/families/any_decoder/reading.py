"""From a config.json to an `AnyDecoder`, or to the reason why transformers' module cannot be trained."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rlcore.core.errors import UserError, suggest
from rlcore.families.any_decoder.architecture import AnyDecoder
from rlcore.families.any_decoder.building import (
    Unsupported,
    body_of,
    build,
    language_model_of,
    layers_of,
    multimodal_class,
    parse_config,
    quietly,
    refused_if_failing,
)
from rlcore.families.any_decoder.check import check_model
from rlcore.families.any_decoder.cpu_kernels import plain_recurrent_layers
from rlcore.families.any_decoder.shrinking import share_of_experts
from rlcore.families.any_decoder.tensors import rules_of, saved_parameters
from rlcore.families.architecture import TensorNames
from rlcore.families.deepseek import as_transformers_knows

_CONTEXTS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "model_max_length")
_UNLIMITED_CONTEXT = 2**20  # of a model without positions
_OLDER_FIELDS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "torch_dtype", "quantization_config")
_FURTHER_ROPE_FIELDS = ("type", "mscale", "mscale_all_dim", "truncate")
# Older checkpoints hold RoPE's tables and causal masks. Heads that predict further tokens are not trained.
_UNUSED = ("*.inv_freq", "*attn.bias", "*attention.bias", "*.masked_bias", "*.causal_mask", "mtp.*", "model.mtp*")


def read_any_decoder(config: dict[str, Any], where: str, overrides: Mapping[str, Any] | None = None) -> AnyDecoder:
    """`where` names the file in messages, and `overrides` has the fields that the recipe sets."""
    import transformers

    config = as_transformers_knows(config)
    kind = config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        code = " (rlcore does not train the Python code in a model's folder)" if "auto_map" in config else ""
        raise UserError(
            f"{where}: model_type={kind!r} is not supported: no family of rlcore describes it, and transformers "
            f"{transformers.__version__} does not know it{code}; upgrade transformers, or add it with model.families"
        )
    unquantized = {name: value for name, value in config.items() if name != "quantization_config"}
    try:
        text = json.dumps(unquantized, sort_keys=True)
        if overrides:
            with refused_if_failing("transformers refuses its config"):
                parsed = parse_config(text)
            _check_overrides(parsed, overrides)
        return _read(text)
    except Unsupported as reason:
        raise UserError(f"{where}: model_type={kind!r} cannot be trained as transformers' module: {reason}") from None


def _check_overrides(config: Any, overrides: Mapping[str, Any], key: str = "model.config_overrides") -> None:
    """transformers keeps a field that it does not know, and ignores it."""
    known = {*config.__dataclass_fields__, *config.attribute_map, "model_type", *_OLDER_FIELDS}
    for name, value in overrides.items():
        if name not in known:
            advice = "the text model's fields are under text_config" if "text_config" in known else suggest(name, known)
            raise UserError(f"{key}.{name} is not a field of {config.model_type}; {advice}")
        if isinstance(value, dict) and name in ("rope_scaling", "rope_parameters"):
            _check_rope_overrides(config, value, f"{key}.{name}")
        elif isinstance(value, dict) and hasattr(nested := getattr(config, name, None), "attribute_map"):
            _check_overrides(nested, value, f"{key}.{name}")


def _check_rope_overrides(config: Any, overrides: Mapping[str, Any], key: str) -> None:
    """A model with several types of layer has a block for each."""
    from transformers.modeling_rope_utils import RopeParameters

    known = {*RopeParameters.__annotations__, *_FURTHER_ROPE_FIELDS, *config.ignore_keys_at_rope_validation}
    for name, value in overrides.items():
        if isinstance(value, dict) and name in (getattr(config, "layer_types", None) or ()):
            _check_rope_overrides(config, value, f"{key}.{name}")
        elif name not in known:
            raise UserError(f"{key}.{name} is not a field of RoPE; {suggest(name, known)}")


@functools.cache
def _read(config_json: str) -> AnyDecoder:
    with refused_if_failing("transformers refuses its config"):
        outer = parse_config(config_json)
    if outer.is_encoder_decoder:
        raise Unsupported("it is an encoder-decoder model")
    kind, config = language_model_of(outer)
    with refused_if_failing("transformers cannot build it"):
        module = build(kind, config, "eager", torch.float32, "meta")
        head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    if not isinstance(head, torch.nn.Linear) or not isinstance(embedding, torch.nn.Embedding):
        raise Unsupported("it does not have one embedding and one linear head")
    if outer is not config and multimodal_class(outer) is None:
        raise Unsupported(f"transformers cannot generate text with it, only with its part {config.model_type}")
    with quietly(), plain_recurrent_layers():
        findings = check_model(kind, config, outer)
        rules, saved_names = rules_of(module, findings.linears)
    names, (body_name, body) = {each: name for name, each in module.named_modules()}, body_of(module)
    keys = {parameter: key for key, parameter in saved_parameters(module).items()}
    fields, layers = config.to_dict(), len(layers_of(body))
    heads = _size(config, fields, "num_attention_heads") or 1
    further = range(layers, layers + (fields.get("num_nextn_predict_layers") or 0))
    return AnyDecoder(
        hidden=head.in_features,
        heads=heads,
        kv_heads=_size(config, fields, "num_key_value_heads") or heads,
        head_dim=_size(config, fields, "head_dim") or max(1, head.in_features // heads),
        ffn=head.in_features,
        vocab=min(head.out_features, embedding.num_embeddings),
        context=_context(config, fields),
        norm_eps=0.0,
        attention=(),
        tied=head.weight is embedding.weight,
        padding_id=getattr(config, "pad_token_id", None),
        names=TensorNames(embedding=names[embedding], head=names[head]),
        unused_tensors=(*_UNUSED, *(f"{body_name}.layers.{layer}.*" for layer in further)),
        text_config=None if outer is config else json.loads(config.to_json_string(use_diff=False)),
        config_json=config_json,
        class_name=kind.__name__,
        depth=layers,
        body=body_name,
        expert_share=share_of_experts(fields),
        findings=findings,
        rules=tuple(rules),
        head_rules=tuple(keys[each] for each in (head.weight, head.bias) if each is not None),
        saved_names=saved_names,
        unused_patterns=tuple(sorted(module._keys_to_ignore_on_load_unexpected or ())),
    )


def _size(config: Any, fields: dict[str, Any], name: str) -> int | None:
    """Under whatever name this config has it. An attribute would fail where the layers differ in that size."""
    value = fields.get(config.attribute_map.get(name, name))
    return value if isinstance(value, int) and value > 0 else None


def _context(config: Any, fields: dict[str, Any]) -> int:
    """Beyond its original context, LongRoPE turns every token by other angles, so later tokens change earlier ones."""
    stated = next(filter(None, (_size(config, fields, name) for name in _CONTEXTS)), _UNLIMITED_CONTEXT)
    return min([stated, *_longrope_limits(fields.get("rope_parameters") or {})])


def _longrope_limits(rope: dict[str, Any]) -> Iterator[int]:
    if rope.get("rope_type") == "longrope":
        yield rope["original_max_position_embeddings"]
    for of_layer_type in rope.values():
        if isinstance(of_layer_type, dict):
            yield from _longrope_limits(of_layer_type)
