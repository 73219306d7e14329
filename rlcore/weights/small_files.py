"""Writing what stands beside a model's weights: its configs, tokenizer and chat template."""

import shutil
from pathlib import Path
from typing import Any

import torch

from rlcore.core.files import read_json, write_json
from rlcore.formats.hf_folder import LICENCE_FILES, PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES, copy_small_files
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.tokenizer import correct_tokenizer_class

_DTYPE_FIELDS = ("dtype", "torch_dtype")


def write_small_files(source: Pretrained, dtype: torch.dtype | None, folder: Path) -> None:
    """Call it last: without config.json, no one takes what a killed process left behind for a model."""
    replaced = TEMPLATE_FILES if source.chat_template else ()
    patterns = [each for each in (*TOKENIZER_FILES, *PROCESSOR_FILES, *LICENCE_FILES) if each not in replaced]
    copy_small_files(source.folder, patterns, folder)
    correct_tokenizer_class(folder)
    if source.chat_template:
        _write_chat_template(source.chat_template, folder)
    # The source's own spelling stays, so that whichever transformers read it also reads this.
    config = _with_dtype(source.config, str(dtype).removeprefix("torch."), add=True) if dtype else source.config
    for name, values in {"generation_config.json": _generation_config(source), "config.json": config}.items():
        if (source.folder / name).exists() and read_json(source.folder / name) == values:
            shutil.copyfile(source.folder / name, folder / name)
        else:
            write_json(values, folder / name)


def _with_dtype(config: dict[str, Any], dtype: str, add: bool = False) -> dict[str, Any]:
    """A multimodal model states it for each of its parts too."""
    parts = {name: _with_dtype(value, dtype) for name, value in config.items() if isinstance(value, dict)}
    spellings = [name for name in _DTYPE_FIELDS if name in config] or ["torch_dtype"] * add
    return config | parts | dict.fromkeys(spellings, dtype)


def _generation_config(source: Pretrained) -> dict[str, Any]:
    if (source.folder / "generation_config.json").exists():
        generation = read_json(source.folder / "generation_config.json")
    else:
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = {name: source.config[name] for name in names if name in source.config}
    declared = generation.get("eos_token_id")
    ids = [declared] if isinstance(declared, int) else declared or []
    if added := sorted(source.stop_ids - set(ids)):  # elsewhere too, a reply ends where it did in training
        generation["eos_token_id"] = ids + added
    return generation


def _write_chat_template(template: str, folder: Path) -> None:
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    file = folder / "tokenizer_config.json"
    if file.exists() and "chat_template" in (settings := read_json(file)):  # where older readers look
        write_json(settings | {"chat_template": template}, file)
