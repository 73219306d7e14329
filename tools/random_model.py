"""Models with random weights: as a worker's set-up with made-up batches, or as a folder for the command."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlcore.algorithms.registry import algorithm_for
from rlcore.cluster.placement import Devices, place
from rlcore.cluster.worker import WorkerSetup
from rlcore.config.load import recipe_for_model
from rlcore.families.lora import lora_for
from rlcore.families.registry import read_architecture
from rlcore.formats.pretrained import Pretrained, open_weights
from rlcore.formats.random_model import write_random_model
from rlcore.run.model_files import read_architectures
from tools.shapes import llama

VOCAB = 8_192


def small_llama(*, hidden: int, layers: int) -> dict[str, Any]:
    return llama(hidden, hidden * 11 // 4, layers, 4, 2, vocab=VOCAB)


def random_setup(folder: Path, config: dict[str, Any], overrides: list[str], longest: int = 64) -> WorkerSetup:
    write_random_model(config, read_architecture(config, "config.json"), folder, torch.bfloat16)
    base = ["rollout.kv_cache_gib=0.1", "train.max_tokens_per_microbatch=4096"]  # the same figures on every machine
    recipe = recipe_for_model(str(folder), [*base, *overrides])
    architectures = read_architectures(recipe, algorithm_for(recipe).roles)
    sources = {}
    for role, model in architectures.items():
        lora = lora_for(recipe.model.lora, model) if role in ("policy", "reference") else None
        sources[role] = Pretrained(folder, config, model, open_weights(folder, model), model.vocab, lora=lora)
    return WorkerSetup(recipe, sources, place(recipe, architectures, Devices("cpu")), longest)


def write_word_tokenizer(folder: Path, vocab: int) -> None:
    """Token n is the word "wn", so a text's length is known. The first one ends a reply."""
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocab)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    saved = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0", split_special_tokens=False)
    saved.save_pretrained(folder)
