"""The checked model that a run or a conversion starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.families.architecture import Architecture
from rlcore.families.lora import Lora
from rlcore.families.slice_map import SliceMap
from rlcore.formats import hf_folder
from rlcore.formats.lora_weights import holds_adapter, open_adapted_weights
from rlcore.formats.megatron_weights import is_megatron_checkpoint, open_megatron_weights
from rlcore.formats.peft_adapter import base_of, with_peft_adapter
from rlcore.formats.stored_weights import StoredWeights, open_hf_weights


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    config: dict[str, Any]  # its config.json, with the recipe's overrides
    architecture: Architecture
    weights: StoredWeights
    # The policy is a distribution over the ids below this. Embedding rows beyond the tokenizer's ids are
    # neither sampled by the engine nor counted in the trainer's softmax.
    usable_vocab: int
    stop_ids: frozenset[int] = frozenset()
    chat_template: str | None = None  # the recipe's, in place of the model's own
    lora: Lora | None = None


def open_weights(folder: Path, model: Architecture, base: str | None = None) -> StoredWeights:
    """`base` is for a LoRA run's checkpoint whose base model has moved."""
    if under := base_of(str(folder)):
        weights = open_weights(hf_folder.fetch(under.name, under.revision, weights=True), model)
        return with_peft_adapter(weights, under, folder, model)
    if not is_megatron_checkpoint(folder):
        return open_hf_weights(folder, model)
    if holds_adapter(folder):
        return open_adapted_weights(folder, model, open_weights, base)
    return open_megatron_weights(folder, SliceMap.of(model))
