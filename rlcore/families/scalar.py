"""Any family's decoder with a head of one output: a critic, or a reward model."""

from dataclasses import replace
from typing import Any

from rlcore.config.schema.models import ModelConfig
from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture
from rlcore.families.registry import read_architecture

_CLASSIFIER_FIELDS = ("id2label", "label2id", "num_labels", "problem_type")


def is_classifier(config: dict[str, Any]) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and any(str(name).endswith("ForSequenceClassification") for name in names)


def read_scalar_architecture(config: dict[str, Any], where: str, settings: ModelConfig | None = None) -> Architecture:
    """A sequence classifier brings its head. A language model's is dropped, and the new one has no source."""
    has_head = is_classifier(config)
    decoder = {name: value for name, value in config.items() if name not in _CLASSIFIER_FIELDS}
    if has_head:
        labels = config.get("num_labels") or len(config.get("id2label") or range(2))  # the format's default is 2
        if labels != 1:
            raise UserError(f"{where} describes a classifier with {labels} labels; a score needs num_labels=1")
        del decoder["architectures"]
    model = read_architecture(decoder, where, settings)
    unused = (*model.unused_tensors, f"{model.names.head}.weight")
    return replace(model, head="score" if has_head else "new score", tied=False, unused_tensors=unused)
