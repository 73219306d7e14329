"""Reading a config.json so that every field is mapped, declared irrelevant, or refused.

The readers of the fields that most decoders share are here too, and the recipe's overrides.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture, Attention
from rlcore.layers.rope import Llama3Bands, Rope, YarnBands

Value = TypeVar("Value", int, float, bool, str, list[Any], dict[str, Any])

_FULL = "full_attention"
_OLDER_ROPE = ("rope_theta", "rope_scaling", "rope_local_base_freq")


class ConfigFields:
    """The fields of a config.json. It tracks which ones a family has read, so that rlcore can refuse the others."""

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._values, self.where = dict(values), where
        self._read: set[str] = set()
        self._blocks: list[ConfigFields] = []

    def assume(self, **defaults: Any) -> None:
        """Give defaults for fields that the file lacks. A field that is null in the file stays null."""
        self._values = defaults | self._values

    def take(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """Read a field. Without a `default`, the field is required. Numbers must be positive."""
        value = self.optional(name, kind)
        if value is not None:
            return value
        if default is None:
            raise UserError(f"{self.where} lacks the field {name}")
        return default

    def optional(self, name: str, kind: type[Value]) -> Value | None:
        """Read a field like `take`, but return None if it is absent or null."""
        value = self._get(name)
        if value is None:
            return None
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind is not bool and isinstance(value, int | float) and not value > 0):
            wanted = f"a positive {kind.__name__}" if kind in (int, float) else f"a {kind.__name__}"
            raise UserError(f"{self.where}: {name}={value!r} must be {wanted}")
        return value

    def count(self, name: str) -> int:
        """Read a required whole number that may be 0."""
        return 0 if self.is_zero(name) else self.take(name, int)

    def is_zero(self, name: str) -> bool:
        """Whether the field is 0. This counts as reading it."""
        return bool(self._get(name) == 0)

    def token_id(self, name: str, vocab: int) -> int | None:
        """Read an optional token id. A negative id, as in older configs, counts from the end of the vocabulary."""
        value = self._get(name)
        if value is not None and not (type(value) is int and -vocab <= value < vocab):
            raise UserError(f"{self.where}: {name}={value!r} is not one of the model's {vocab} token ids")
        return None if value is None else value % vocab

    def block(self, name: str) -> "ConfigFields":
        """Read a nested config. The family must read all of its fields too."""
        self._blocks.append(ConfigFields(self.take(name, dict), f"{self.where}, {name}"))
        return self._blocks[-1]

    def require(self, name: str, supported: object) -> None:
        """Refuse the config if the field has any other value than `supported`. It may be absent or null."""
        value = self._get(name)
        if value not in (None, supported):
            raise UserError(f"{self.where}: {name}={value!r} is not supported; only {supported!r} is")

    def ignore(self, names: Iterable[str]) -> None:
        """Accept these fields without reading them, here and in the nested configs that `block` has returned."""
        names = list(names)
        self._read.update(names)
        for block in self._blocks:
            block.ignore(names)

    def unread(self) -> list[str]:
        """The fields that have not been read yet. Fields that are null do not count."""
        own = [name for name, value in self._values.items() if value is not None and name not in self._read]
        return own + [name for block in self._blocks for name in block.unread()]

    def _get(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)


def read_decoder(config: ConfigFields, rope: Rope | None = None) -> Architecture:
    """Read a Llama-style decoder without biases from Llama's field names. A family then changes what differs."""
    config.assume(max_position_embeddings=2048)
    hidden, vocab = config.take("hidden_size", int), config.take("vocab_size", int)
    heads = config.take("num_attention_heads", int)
    config.require("hidden_act", "silu")
    rope, head_dim = rope or read_rope(config), config.take("head_dim", int, hidden // heads)
    if rope.fraction != 1 and rope.channels(head_dim) not in range(2, head_dim + 1, 2):
        raise UserError(f"{config.where}: partial_rotary_factor must give an even part of a head's {head_dim} channels")
    return Architecture(
        hidden=hidden,
        heads=heads,
        kv_heads=config.take("num_key_value_heads", int, heads),
        head_dim=head_dim,
        ffn=config.take("intermediate_size", int),
        vocab=vocab,
        context=config.take("max_position_embeddings", int),
        norm_eps=config.take("rms_norm_eps", float, 1e-6),
        attention=(Attention(rope),) * config.take("num_hidden_layers", int),
        tied=config.take("tie_word_embeddings", bool, False),
        padding_id=config.token_id("pad_token_id", vocab),
    )


def with_windows(model: Architecture, window: int | None, layers: Sequence[int] | None = None) -> Architecture:
    """Return a copy of the model in which these layers have a sliding window; by default, all layers."""
    attention = (
        replace(own, window=window) if layers is None or layer in layers else own
        for layer, own in enumerate(model.attention)
    )
    return replace(model, attention=tuple(attention))


def layers_of_type(config: ConfigFields, wanted: str, count: int, default: Sequence[int]) -> Sequence[int]:
    """By the config's `layer_types`, in which the others have full attention; `default` if it lacks that field."""
    types = config.optional("layer_types", list)
    if types is None:
        return default
    if len(types) != count or any(kind not in (wanted, _FULL) for kind in types):
        raise UserError(f"{config.where}: layer_types must hold {wanted} or {_FULL} for each of the {count} layers")
    return [layer for layer, kind in enumerate(types) if kind == wanted]


def text_model_of(
    config: ConfigFields,
    declare: Callable[[ConfigFields], Architecture],
    alone: dict[str, Any],
    *,
    is_tied: bool,
    unused: Sequence[str],
) -> Architecture:
    """Of a multimodal model. `alone` has the text model's type and class, and `is_tied` is the format's default."""
    text = config.block("text_config")
    text.require("model_type", alone["model_type"])
    model, tied = declare(text), config.take("tie_word_embeddings", bool, is_tied)
    text_config = config.take("text_config", dict) | alone | {"tie_word_embeddings": tied}
    return replace(model, tied=tied, text_config=text_config, unused_tensors=(*model.unused_tensors, *unused))


def read_rope(config: ConfigFields, fraction: float | None = None, ignored: Sequence[str] = ()) -> Rope:
    """Read `rope_theta` and `rope_scaling`, or their newer spelling `rope_parameters`.

    :param fraction: for a family that can rotate only a part of each head, the default of `partial_rotary_factor`.
    :param ignored: fields of `rope_scaling` or `rope_parameters` to skip.
    """
    newer, older = config.take("rope_parameters", dict, {}), config.take("rope_scaling", dict, {})
    block = {name: value for name, value in (older or newer).items() if name not in ignored}
    base, name = config.take("rope_theta", float, 10_000.0), "rope_scaling" if older else "rope_parameters"
    return rope_from(config, block, name, base, fraction)


def rope_from(
    config: ConfigFields, block: dict[str, Any], name: str, default_base: float, fraction: float | None = None
) -> Rope:
    """Read one block of RoPE settings. `name` is what messages call it."""
    fields = ConfigFields(block, f"{config.where}, {name}")
    fields.assume(rope_theta=default_base)
    base, kind = fields.take("rope_theta", float), fields.take("rope_type", str, fields.take("type", str, "default"))
    for each in (config, fields):
        if fraction:
            fraction = each.take("partial_rotary_factor", float, fraction)
        else:
            each.require("partial_rotary_factor", 1.0)
    context = config.take("max_position_embeddings", int)
    if kind == "default":
        rope = Rope(base)
    elif kind == "linear":
        rope = Rope(base, fields.take("factor", float))
    elif kind == "llama3":
        low, high = fields.take("low_freq_factor", float), fields.take("high_freq_factor", float)
        bands = Llama3Bands(low, high, fields.take("original_max_position_embeddings", int, context))
        rope = Rope(base, fields.take("factor", float), bands)
    elif kind == "yarn":
        rope = _yarn(fields, base, context)
    else:
        raise UserError(f"{fields.where}: rope_type={kind!r} is not supported; default, linear, llama3 and yarn are")
    if fields.unread():
        raise UserError(f"{fields.where}: {', '.join(fields.unread())} is not supported with rope_type={kind!r}")
    return replace(rope, fraction=fraction or 1.0)


def _yarn(fields: ConfigFields, base: float, context: int) -> Rope:
    factor, original = fields.take("factor", float), fields.take("original_max_position_embeddings", int, context)
    low, high = fields.take("beta_slow", float, 1.0), fields.take("beta_fast", float, 32.0)
    fields.ignore(["attn_factor"])  # DeepSeek-R1-0528-Qwen3 has it, but neither transformers nor vLLM reads it
    turned, whole = (
        0 if fields.is_zero(name) else fields.optional(name, float) for name in ("mscale", "mscale_all_dim")
    )
    usual = yarn_gain(factor, turned) / yarn_gain(factor, whole) if turned and whole else yarn_gain(factor, 1)
    amplitude = fields.take("attention_factor", float, usual)
    return Rope(base, factor, YarnBands(low, high, original, fields.take("truncate", bool, True)), amplitude)


def yarn_gain(factor: float, strength: float) -> float:
    """By how much YaRN lengthens queries and keys."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config with `model.config_overrides`. Nested blocks are merged, and other values replaced."""
    _check_rope_spelling(config, overrides)
    changed = dict(config)
    for name, value in overrides.items():
        both_blocks = isinstance(value, dict) and isinstance(config.get(name), dict)
        changed[name] = overridden(config[name], value) if both_blocks else value
    if "rope_type" in overrides and "type" in changed:  # its older name, which some readers prefer
        changed["type"] = overrides["rope_type"]
    if "type" in overrides and "rope_type" in changed:
        changed["rope_type"] = overrides["type"]
    return changed


def _check_rope_spelling(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Given both spellings, transformers silently drops parts of one, and which parts depends on its version."""
    if config.get("rope_parameters"):
        wrong, right = [name for name in _OLDER_ROPE if name in overrides], "rope_parameters"
    else:
        wrong, right = [name for name in overrides if name == "rope_parameters"], "rope_theta and rope_scaling"
    if wrong:
        raise UserError(
            f"model.config_overrides sets {wrong[0]}, but this config.json has {right} instead; override {right}"
        )
