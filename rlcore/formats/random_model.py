"""Models with random weights, and tiny relatives of real ones."""

import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rlcore.core.files import write_json
from rlcore.families.any_decoder.shrinking import fill_at_random
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import SliceMap
from rlcore.formats.hf_folder import TOKENIZER_FILES, WEIGHTS_FILE, copy_small_files

CHARACTERS = ("</s>", *string.printable)


def write_random_model(
    config: dict[str, Any], model: Architecture, folder: Path, dtype: torch.dtype, spread: float = 0.02
) -> None:
    generator, tensors, slice_map = torch.Generator().manual_seed(0), {}, SliceMap.of(model)
    for name, shape in slice_map.hf_shapes.items():
        values = torch.empty(shape)
        if model.implementation == "transformers":  # nothing says which of its tensors are gains
            fill_at_random(name, values, generator)
        else:
            is_gain = len(shape) == 1 and name.endswith(".weight") and not model.zero_centered_norms
            values.normal_(float(is_gain), spread, generator=generator)
        tensors[name] = values if name in slice_map.fixed_names else values.to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})
    write_json(config, folder / "config.json")


def copy_tokenizer(source: Path, folder: Path) -> None:
    copy_small_files(source, (*TOKENIZER_FILES, "generation_config.json"), folder)


def write_character_tokenizer(folder: Path) -> None:
    """Each of `CHARACTERS` is a token, and the first one ends a reply."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(CHARACTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    saved = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=CHARACTERS[0], chat_template=template)
    saved.save_pretrained(folder)
