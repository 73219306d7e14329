"""Stacked experts come back in the form that the source had, and untrained tensors come back as they were."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlcore.core.errors import UserError
from rlcore.core.files import remove_folder
from rlcore.core.layout import Coordinates, Layout
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.formats.checkpoint import open_checkpoint
from rlcore.formats.unused_files import LinkedUnusedFiles
from rlcore.weights.conversion import Conversion
from tests.support import oracle, tiny
from tests.support.runs import train_in_pool
from tests.support.stored import (
    as_fp8,
    assert_same_bits,
    convert,
    dequantized_by_transformers,
    fp8_config,
    read_with,
    tensors_of,
    there_and_back,
    with_tensors,
)
from tests.support.workers import pretrained

GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"
UNUSED = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.linspace(0, 1, 8, dtype=torch.float16),
    "model.layers.1.self_attn.rotary_emb.inv_freq": torch.tensor(1 / 3),
    "model.layers.2.self_attn.rotary_emb.inv_freq": torch.arange(500),
}


@pytest.fixture(scope="module")
def stacked(family_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacked")
    oracle.load(family_model("qwen3_moe")).save_pretrained(folder, save_original_format=False)
    assert GATE_UP in tensors_of(folder)
    return tiny.save_tokenizer(folder)


def test_each_rank_reads_its_experts_from_a_stack(family_model, stacked):
    source, expected = pretrained(stacked), tensors_of(family_model("qwen3_moe"))
    slice_map, layout = SliceMap.of(source.architecture), Layout(2, 2, (5,), ep=2, expert_tp=2)
    pieces = [piece for rank in range(4) for piece in slice_map.held_at(layout, layout.coordinates(rank))]
    assert {piece.hf_name for piece in pieces} == expected.keys()
    for piece, values in source.weights.read(pieces):
        assert values.equal(expected[piece.hf_name][as_index(piece.hf_region)])


@pytest.mark.parametrize("block", [None, [16, 7]], ids=["fp32", "fp8"])
def test_stacks_go_there_and_back(stacked, tmp_path, block):
    source, expected = stacked, tensors_of(stacked)
    if block:
        stored = as_fp8(expected, block)
        source = with_tensors(stacked, tmp_path / "fp8", stored, quantization_config=fp8_config(block))
        expected = dequantized_by_transformers(stored, block)
    assert_same_bits(tensors_of(there_and_back(source, tmp_path)), expected)


def test_a_stack_without_experts(tiny_model, tmp_path):
    name = "model.layers.{layer}.self_attn.qkv_proj.weight"
    read = read_with(lambda rule: replace(rule, stacked=name) if rule.key.endswith("qkv.weight") else rule)
    apart, joined = tensors_of(tiny_model), tensors_of(tiny_model)
    for layer in range(5):
        parts = [joined.pop(f"model.layers.{layer}.self_attn.{part}_proj.weight") for part in "qkv"]
        joined[name.format(layer=layer)] = torch.cat(parts)
    source = pretrained(with_tensors(tiny_model, tmp_path / "joined", joined), read=read)
    pieces = SliceMap.of(source.architecture).held_at(Layout(2, 1, (5,)), Coordinates(tp=1, dp=0, pp=0))
    assert all(values.equal(apart[own.hf_name][as_index(own.hf_region)]) for own, values in source.weights.read(pieces))
    Conversion(source).to_megatron(tmp_path / "megatron")
    Conversion(pretrained(tmp_path / "megatron", read=read)).to_hf(tmp_path / "hf")
    assert_same_bits(tensors_of(tmp_path / "hf"), joined)


def test_a_tensor_without_an_axis_goes_there_and_back(tiny_model, tmp_path):
    read = read_with(lambda rule: replace(rule, sources={"model.norm.weight": (1,)}) if "final" in rule.key else rule)
    tensors = tensors_of(tiny_model) | {"model.norm.weight": torch.tensor(0.3)}
    source = pretrained(with_tensors(tiny_model, tmp_path / "source", tensors), read=read)
    Conversion(source).to_megatron(tmp_path / "megatron")
    Conversion(pretrained(tmp_path / "megatron", read=read)).to_hf(tmp_path / "hf")
    assert_same_bits(tensors_of(tmp_path / "hf"), tensors)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (GATE_UP, (4, 48, 40), r"has shape \[4, 48, 40\], but config.json implies \[4, 40, 48\]"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", (20, 48), f"twice: alone, and in {GATE_UP}"),
    ],
)
def test_a_faulty_stack_is_named(stacked, tmp_path, name, shape, message):
    with pytest.raises(UserError, match=message):
        pretrained(with_tensors(stacked, tmp_path, tensors_of(stacked) | {name: torch.ones(shape)}))


@pytest.mark.parametrize("lora", [0, 2])
def test_a_run_from_fp8_stacks_with_untrained_tensors(cpu_ranks, tiny_recipe, stacked, tmp_path, lora):
    stored = as_fp8(tensors_of(stacked), [16, 7]) | UNUSED
    source = with_tensors(stacked, tmp_path / "fp8", stored, quantization_config=fp8_config([16, 7]))
    settings = f"model.path={source} model.dtype=bfloat16 model.lora.rank={lora} checkpoint.every=1 checkpoint.keep=3"
    run = train_in_pool(
        cpu_ranks(1), tiny_recipe, tmp_path / "run", f"{settings} eval.sets={{}} train.prompts_per_step=2"
    )
    final, start = tensors_of(run / "final"), dequantized_by_transformers(stored, [16, 7])
    assert final.keys() == start.keys() and 0 < (final[GATE_UP] - start[GATE_UP]).abs().max() < 0.05
    assert_same_bits({name: final[name] for name in UNUSED}, UNUSED)
    assert_same_bits(tensors_of(convert("megatron-to-hf", run, tmp_path / "hf")), final)
    assert not any("quantization" in file.read_text() for file in run.glob("**/config.json"))
    assert AutoModelForCausalLM.from_pretrained(run / "final").get_parameter(GATE_UP).equal(final[GATE_UP])
    checkpoints = [open_checkpoint(run / f"checkpoints/step_{step}").folder for step in (1, 2, 3)]
    links = [file.stat().st_nlink for folder in checkpoints for file in folder.glob("unused*")]
    assert links == ([] if lora else [2, 1, 2])


def test_a_run_from_deepseek_as_it_is_released(cpu_ranks, tiny_recipe, family_model, tmp_path):
    """In FP8, with the routers' biases in fp32, and with a prediction layer after the last one."""
    tensors = tensors_of(family_model("deepseek_v3"))
    tensors |= {name.replace(".4.", ".5.", 1): own.clone() for name, own in tensors.items() if ".layers.4." in name}
    biases = {name: own for name, own in tensors.items() if name.endswith("e_score_correction_bias")}
    stored, config = as_fp8(tensors, [16, 16]) | biases, fp8_config([16, 16])
    source = with_tensors(family_model("deepseek_v3"), tmp_path / "fp8", stored, quantization_config=config)
    assert not pretrained(source).weights.is_finer_than_bfloat16
    settings = f"model.path={source} model.dtype=bfloat16 eval.sets={{}} train.steps=1 train.prompts_per_step=1"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", settings)
    final, start = tensors_of(run / "final"), dequantized_by_transformers(stored, [16, 16])
    kept = [name for name in start if ".layers.5." in name or name in biases]
    assert_same_bits({name: final[name] for name in kept}, {name: start[name] for name in kept})
    assert final.keys() == start.keys() and not final["lm_head.weight"].equal(start["lm_head.weight"])
    assert_same_bits(tensors_of(convert("megatron-to-hf", run, tmp_path / "hf")), final)


def test_untrained_tensors_are_sharded_and_never_cast(tiny_model, tmp_path):
    source = with_tensors(tiny_model, tmp_path / "source", tensors_of(tiny_model) | UNUSED)
    back = tensors_of(there_and_back(source, tmp_path, "--dtype=bfloat16", "--shard-gib=2e-6"))
    assert_same_bits(back, {name: tensor.bfloat16() for name, tensor in tensors_of(tiny_model).items()} | UNUSED)
    assert len(list(tmp_path.glob("megatron/unused-*.safetensors"))) > 1


def test_checkpoints_link_to_what_is_left_or_else_copy(tiny_model, tmp_path):
    weights = pretrained(with_tensors(tiny_model, tmp_path / "source", tensors_of(tiny_model) | UNUSED)).weights
    files = LinkedUnusedFiles()

    def links_after_saving(step):
        (folder := tmp_path / str(step)).mkdir()
        names = files.add_to(folder, folder, weights, 2000)
        assert_same_bits(tensors_of(folder), UNUSED)
        return {(folder / name).stat().st_nlink for name in names}

    assert [links_after_saving(step) for step in (1, 2)] == [{1}, {1}]
    max((tmp_path / "1").iterdir()).unlink()
    assert links_after_saving(3) == {2} and {file.stat().st_nlink for file in (tmp_path / "1").iterdir()} == {1}
    with patch("os.link", side_effect=PermissionError):
        assert links_after_saving(4) == {1}
    remove_folder(tmp_path / "3")
    assert links_after_saving(5) == {2}


def test_fixed_tensors_stay_in_fp32(tiny_model, tmp_path):
    read = read_with(lambda rule: replace(rule, fixed="final_layernorm" in rule.key))
    fixed = {"model.norm.weight": tensors_of(tiny_model)["model.norm.weight"]}
    Conversion(pretrained(tiny_model, read=read), torch.bfloat16).to_megatron(tmp_path / "megatron")
    megatron = pretrained(tmp_path / "megatron", read=read)
    Conversion(megatron, torch.bfloat16).to_hf(tmp_path / "hf")
    expected = {name: tensor.bfloat16() for name, tensor in tensors_of(tiny_model).items()} | fixed
    assert_same_bits(tensors_of(tmp_path / "hf"), expected)
    assert json.loads((tmp_path / "megatron/rlcore.json").read_text())["tensors"]["model.norm.weight"][1] == "F32"
    assert not any(each.weights.is_finer_than_bfloat16 for each in (megatron, pretrained(tmp_path / "hf", read=read)))
