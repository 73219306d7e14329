"""PEFT adapters of linear layers whose weights are stored as [inputs, outputs], as GPT-2's are."""

import json
from dataclasses import replace

import torch
from peft import PeftModel
from transformers.pytorch_utils import Conv1D

from rlcore.config.schema.models import LoraConfig
from rlcore.families.lora import lora_for
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.formats.hub import Repository
from rlcore.formats.pretrained import open_weights
from rlcore.weights.saver import write_peft_adapter
from tests.support import oracle, tiny
from tests.support.stored import read_with
from tests.support.workers import pretrained


def transposed(rule):
    if not rule.key.endswith("linear_fc2.weight"):
        return rule
    return replace(rule, sources={name: shape[::-1] for name, shape in rule.sources.items()}, linear="transposed")


def test_peft_and_rlcore_merge_a_written_adapter_alike(tiny_model, tmp_path):
    model = oracle.load(tiny_model)
    for layer in model.model.layers:
        layer.mlp.down_proj = Conv1D(48, 56)
    source = pretrained(tiny.save_randomized(model, tmp_path / "base"), read=read_with(transposed))
    lora = lora_for(LoraConfig(rank=3, targets=["down_proj"]), source.architecture)
    factors = ((name, torch.randn(shape)) for name, shape in lora.slice_map.hf_shapes.items())
    write_peft_adapter(factors, lora, source.weights, Repository(str(source.folder), None), tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["fan_in_fan_out"] is True

    merged = PeftModel.from_pretrained(model, tmp_path / "adapter").merge_and_unload().state_dict()
    pieces = [part for piece in SliceMap.of(source.architecture).whole() for part in piece.split(1000)]
    for piece, values in open_weights(tmp_path / "adapter", source.architecture).read(pieces):
        torch.testing.assert_close(values, merged[piece.hf_name][as_index(piece.hf_region)])
