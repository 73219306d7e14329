"""Any family's decoder with a head of one output: a critic, or a reward model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlcore.core.errors import UserError
from rlcore.families.architecture import OUTPUT, VALUE_HEAD, Architecture, TensorRule
from rlcore.families.registry import read_architecture

_CLASSIFIER = "ForSequenceClassification"
_LABEL_FIELDS = ("id2label", "label2id", "num_labels", "problem_type")


def is_classifier(config: dict[str, Any]) -> bool:
    return _class_name(config).endswith(_CLASSIFIER)


def read_scalar_architecture(config: dict[str, Any], where: str, ignored: Sequence[str] = ()) -> Architecture:
    """A sequence classifier brings its head. A language model's is dropped, and the new one has no source."""
    has_head = is_classifier(config)
    decoder = {name: value for name, value in config.items() if name not in _LABEL_FIELDS}
    if has_head:
        labels = config.get("num_labels") or len(config.get("id2label") or range(2))  # the format's default is 2
        if labels != 1:
            raise UserError(f"{where} describes a classifier with {labels} labels; a score needs num_labels=1")
        decoder["architectures"] = [_class_name(config).replace(_CLASSIFIER, "ForCausalLM")]
    model = read_architecture(decoder, where, ignored)
    tensors = [rule for rule in model.tensors if rule.key != OUTPUT]
    if has_head:
        tensors.append(TensorRule(VALUE_HEAD, {"score.weight": (1, model.hidden)}, "replicated"))
    unused = (*model.unused_tensors, "lm_head.weight")
    return replace(model, scalar=True, tied=False, tensors=tuple(tensors), unused_tensors=unused)


def _class_name(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
