"""Models with random weights, and tiny relatives of real ones."""

import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rlcore.core.files import write_json
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import SliceMap
from rlcore.formats.hf_folder import TOKENIZER_FILES, WEIGHTS_FILE, copy_small_files

CHARACTERS = ("</s>", *string.printable)
# vLLM's CPU kernels take these, and every degree of parallelism can be 2.
_SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}


def shrunk_config(config: dict[str, Any], model: Architecture, layers: int) -> dict[str, Any]:
    """With the same vocabulary, context, RoPE and kinds of layer. Of a multimodal model, only the text model."""
    small = (model.text_config or config) | _SIZES | {"head_dim": 32, "num_hidden_layers": layers}
    small |= {name: config[name] for name in ("eos_token_id",) if name in config}
    types = sorted({layer.mixer.layer_type for layer in model.decoder_layers})
    if len(types) > 1 or small.get("layer_types"):
        small["layer_types"] = [types[layer % len(types)] for layer in range(layers)]
    elif "max_window_layers" in small and types == ["full_attention"]:
        small["max_window_layers"] = layers
    if model.expert_layers:
        small.pop("num_local_experts", None)  # another spelling of num_experts
        small |= {"decoder_sparse_step": 1, "mlp_only_layers": [0] if model.dense_layers else []}
    for sublayer in model.sublayers:
        small |= sublayer.tiny_config()
    return small


def write_random_model(
    config: dict[str, Any], model: Architecture, folder: Path, dtype: torch.dtype, spread: float = 0.02
) -> None:
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in SliceMap.of(model).hf_shapes.items():
        is_gain = len(shape) == 1 and name.endswith(".weight") and not model.zero_centered_norms
        tensors[name] = torch.empty(shape).normal_(float(is_gain), spread, generator=generator).to(dtype)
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
