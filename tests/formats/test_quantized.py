"""FP8 and MXFP4 folders are read as the bf16 tensors that transformers makes of them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rlcore.commands.proofs.verify import verify
from rlcore.config.load import recipe_for_model
from rlcore.core.errors import UserError
from rlcore.core.layout import Coordinates, Layout
from rlcore.families.quantization import check_quantization, without_quantization
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.formats.stored_weights import read_folder
from rlcore.formats.tensor_files import FileCache
from tests.support import oracle, tiny
from tests.support.runs import as_under_torchrun
from tests.support.stored import (
    as_fp8,
    assert_same_bits,
    dequantized_by_transformers,
    fp8_config,
    tensors_of,
    there_and_back,
    with_tensors,
)
from tests.support.workers import pretrained

RAGGED = [10, 7]  # it divides no size of the tiny models
WEIGHT = "model.layers.0.mlp.up_proj.weight"
SCALES = f"{WEIGHT}_scale_inv"
EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture(autouse=True)
def in_several_runs(monkeypatch):
    monkeypatch.setattr("rlcore.formats.quantized._RUN_NUMEL", 400)


def fp8_folder(source, folder, block, scale_dtype=torch.float32):
    stored = as_fp8(tensors_of(source), block, scale_dtype)
    with_tensors(source, folder, stored, quantization_config=fp8_config(block))
    return dequantized_by_transformers(stored, block)


def read_all(folder):
    return {tensor.name: tensor.read_whole(FileCache()) for tensor in read_folder(folder)}


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
@pytest.mark.parametrize("block", [RAGGED, [128, 128], [1, 8]])
def test_each_ranks_fp8_slices(tiny_model, tmp_path, block, scale_dtype):
    expected = fp8_folder(tiny_model, tmp_path, block, scale_dtype)
    source = pretrained(tmp_path)
    slice_map, layout = SliceMap.of(source.architecture), Layout(2, 1, (5,))
    pieces = [piece for tp in range(2) for piece in slice_map.held_at(layout, Coordinates(tp=tp, dp=0, pp=0))]
    assert {piece.hf_name for piece in pieces} == expected.keys() and not source.weights.is_finer_than_bfloat16
    for piece, values in source.weights.read_for(torch.float32, pieces):
        assert values.dtype == torch.bfloat16 and values.equal(expected[piece.hf_name][as_index(piece.hf_region)])


def test_a_conversion_is_the_model_that_transformers_loads(family_model, tmp_path):
    fp8_folder(family_model("qwen3_moe"), tmp_path / "fp8", [4, 4])
    there_and_back(tmp_path / "fp8", tmp_path)
    tiny.edit_config(tmp_path / "fp8", quantization_config=fp8_config([4, 4]) | {"dequantize": True})  # on GPUs too
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.bfloat16).state_dict()
        for name in ("hf", "fp8")
    )
    assert_same_bits(ours, theirs)
    assert tensors_of(tmp_path / "hf").keys() == tensors_of(family_model("qwen3_moe")).keys()
    sources = [pretrained(tmp_path / name) for name in ("fp8", "megatron", "hf")]
    assert ["quantization_config" in source.config for source in sources] == [True, False, False]
    assert len({source.weights.fingerprint(SliceMap.of(source.architecture)) for source in sources}) == 1


def test_verify_compares_with_the_dequantized_model(cpu_ranks, tiny_model, tmp_path):
    fp8_folder(tiny_model, tmp_path, RAGGED)
    recipe = recipe_for_model(str(tmp_path), ["rollout.engine=builtin", "rollout.max_new_tokens=4"])
    cpu_ranks(1).run(as_under_torchrun, verify, recipe)  # it raises where they differ


def test_a_multimodal_model_may_state_it_for_its_text_model(family_model, tmp_path):
    source = family_model("gemma3")
    config, stored = json.loads((source / "config.json").read_text()), as_fp8(tensors_of(source), RAGGED)
    nested = config["text_config"] | {"quantization_config": fp8_config(RAGGED)}
    with_tensors(source, tmp_path / "fp8", stored, text_config=nested)
    there_and_back(tmp_path / "fp8", tmp_path)
    assert any("vision" in name and name.endswith("_scale_inv") for name in stored)
    assert_same_bits(tensors_of(tmp_path / "hf"), dequantized_by_transformers(stored, RAGGED))
    assert json.loads((tmp_path / "hf/config.json").read_text()) == config
    assert oracle.load(tmp_path / "hf").config.model_type == "gemma3"


@pytest.mark.parametrize(
    ("shape", "scales"), [((6, 4), ()), ((6, 4), (1,)), ((3, 6, 4), (3, 1, 1)), ((3, 6, 4), (3, 2, 1))]
)
def test_one_fp8_scale_for_a_whole_matrix(tiny_model, tmp_path, shape, scales):
    stored = {"a.weight": torch.randn(shape).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.rand(scales)}
    with_tensors(tiny_model, tmp_path, stored | {"a.activation_scale": torch.ones(())})
    tiny.edit_config(tmp_path, quantization_config=fp8_config(None) | {"activation_scheme": "static"})
    assert_same_bits(read_all(tmp_path), dequantized_by_transformers(stored, (1, 1)))


def mxfp4_tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        f"{EXPERTS}_blocks": torch.randint(256, (3, 10, 4, 16), generator=generator, dtype=torch.uint8),
        f"{EXPERTS}_scales": torch.randint(100, 140, (3, 10, 4), generator=generator, dtype=torch.uint8),
    }


@pytest.mark.parametrize("region", [(range(3), range(128), range(10)), (range(1, 3), range(37, 71), range(3, 8))])
def test_mxfp4(tiny_model, tmp_path, region):
    with_tensors(tiny_model, tmp_path, mxfp4_tensors(), quantization_config={"quant_method": "mxfp4"})
    (tensor,), expected = read_folder(tmp_path), convert_moe_packed_tensors(*mxfp4_tensors().values())
    assert tensor.shape == expected.shape
    assert_same_bits({tensor.name: tensor.read(FileCache(), region)}, {EXPERTS: expected[as_index(region)]})


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({SCALES: None}, fp8_config(RAGGED), f"the folder lacks its scales, {SCALES}"),
        ({SCALES: torch.ones(7, 6)}, fp8_config(RAGGED), r"has shape \[7, 6\], but .*=\[10, 7\] needs \[6, 7\]"),
        (
            {SCALES: torch.ones(6, 7, dtype=torch.int32)},
            fp8_config(RAGGED),
            "I32, which is not a valid type for scales",
        ),
        ({WEIGHT: torch.ones(56, 48)}, fp8_config(RAGGED), f"but {WEIGHT} is stored as F32"),
        ({}, fp8_config(None), "without a weight_block_size"),
        ({}, None, "is quantized as FP8, but .* has no quantization_config"),
        ({}, {"quant_method": "mxfp4"}, "with quant_method='fp8'"),
    ],
)
def test_faulty_fp8_is_named(tiny_model, tmp_path, tensors, config, message):
    stored = as_fp8(tensors_of(tiny_model), RAGGED) | tensors
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    with pytest.raises(UserError, match=message):
        pretrained(with_tensors(tiny_model, tmp_path, stored, quantization_config=config))


@pytest.mark.parametrize(
    ("scales", "method", "message"),
    [
        (None, "mxfp4", f"lacks its scales, {EXPERTS}_scales"),
        ((3, 4, 10), "mxfp4", r"its scales have \[3, 4, 10\], but MXFP4 needs"),
        ((3, 10, 4), "fp8", "is quantized as MXFP4, but"),
    ],
)
def test_faulty_mxfp4_is_named(tiny_model, tmp_path, scales, method, message):
    stored = {name: tensor for name, tensor in mxfp4_tensors().items() if name.endswith("_blocks")}
    stored |= {f"{EXPERTS}_scales": torch.ones(scales, dtype=torch.uint8)} if scales else {}
    with pytest.raises(UserError, match=message):
        read_folder(with_tensors(tiny_model, tmp_path, stored, quantization_config={"quant_method": method}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"quant_method": name}, f"quantized with {name},") for name in ("gptq", "awq", "compressed-tensors")),
        ({"load_in_4bit": True}, "quantized with bitsandbytes"),
        ({"bits": 4}, "does not name"),
        ("fp8", "must be a JSON object"),
        (fp8_config([128, 0]), "must be two positive integers"),
    ],
)
def test_other_quantizations_are_refused_by_name(settings, message):
    for config in ({"quantization_config": settings}, {"text_config": {"quantization_config": settings}}):
        with pytest.raises(UserError, match=message):
            check_quantization(config, "config.json")
        assert "quantization_config" not in json.dumps(without_quantization(config))
