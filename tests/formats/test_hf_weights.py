import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlcore.core.errors import UserError
from tests.support.workers import pretrained

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


def rewritten(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    tensors |= change(tensors)
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {NORM: None}, f"lacks the tensor {NORM}"),
        (lambda old: {NORM: torch.ones(47)}, r"has shape \[47\], but config.json implies \[48\]"),
        (lambda old: {NORM: torch.ones(48, dtype=torch.int8)}, "quantized"),
        (lambda old: {"score.weight": torch.ones(1)}, "holds the tensor score.weight"),
        (lambda old: {"lm_head.weight": old[EMBEDDING] + 1}, "tie_word_embeddings"),
    ],
)
def test_refused(tiny_model, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        pretrained(rewritten(tiny_model, tmp_path, change))


def test_a_stored_tied_head_and_rope_buffers_are_excused(tiny_model, tmp_path):
    def extras(old):
        return {"lm_head.weight": old[EMBEDDING].clone(), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}

    assert (
        pretrained(rewritten(tiny_model, tmp_path, extras)).weights.tensors.keys()
        == pretrained(tiny_model).weights.tensors.keys()
    )


def test_a_download_that_was_cut_short(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is missing or damaged"):
        pretrained(file.parent)
