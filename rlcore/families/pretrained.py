"""The checked model that a run starts from."""

from dataclasses import dataclass
from pathlib import Path

from rlcore.families.architecture import Architecture


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    architecture: Architecture
    tensor_files: dict[str, Path]
    # The policy is a distribution over the ids below this. Embedding rows beyond the tokenizer's ids are
    # neither sampled by the engine nor counted in the trainer's softmax.
    usable_vocab: int
    stop_ids: frozenset[int]
