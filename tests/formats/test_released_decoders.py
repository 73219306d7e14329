"""Quantized models and adapters of decoders that run as transformers' own module."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rlcore.cli.main import main
from tests.support import oracle
from tests.support.any_decoder import save_tiny
from tests.support.stored import assert_same_bits, convert, tensors_of, there_and_back, with_tensors


def test_gpt_oss_in_mxfp4_converts_to_what_transformers_loads(tmp_path):
    source, stored = save_tiny(tmp_path / "floats", "gpt_oss", hidden_size=64, intermediate_size=96), {}
    for name, tensor in tensors_of(source).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            groups = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            stored[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(118, 124, groups, dtype=torch.uint8)
        else:
            stored[name] = tensor.bfloat16()
    with_tensors(source, tmp_path / "mxfp4", stored, quantization_config={"quant_method": "mxfp4", "dequantize": True})
    assert tensors_of(there_and_back(tmp_path / "mxfp4", tmp_path)).keys() == tensors_of(source).keys()
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.bfloat16).state_dict()
        for name in ("hf", "mxfp4")
    )
    assert_same_bits(ours, theirs)


def test_a_checkpoint_opens_only_with_the_implementation_that_wrote_it(tiny_model, tmp_path, capsys):
    key = "model.implementation=transformers"
    written = convert("hf-to-megatron", tiny_model, tmp_path / "megatron", key)
    assert main(["convert", "megatron-to-hf", str(written), str(tmp_path / "hf")]) == 2
    assert f"add {key}" in capsys.readouterr().err
    assert_same_bits(tensors_of(convert("megatron-to-hf", written, tmp_path / "hf", key)), tensors_of(tiny_model))


def test_pefts_adapter_of_gpt2_is_merged(tmp_path):
    settings = LoraConfig(r=3, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, init_lora_weights=False)
    adapted = get_peft_model(oracle.load(save_tiny(tmp_path / "base", "gpt2")), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = oracle.load(convert("megatron-to-hf", tmp_path / "adapter", tmp_path / "hf"))
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())
