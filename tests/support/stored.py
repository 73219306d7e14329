"""Converting and comparing stored models, and making folders in the forms in which large models are released."""

import json
import shutil
from dataclasses import fields

import torch
from safetensors.torch import load_file, save_file

from rlcore.cli.main import main
from rlcore.families.architecture import Architecture
from rlcore.families.registry import read_architecture
from tests.support import tiny


def convert(direction, source, destination, *options):
    assert main(["convert", direction, str(source), str(destination), *options]) == 0
    return destination


def there_and_back(source, folder, *options):
    return convert("megatron-to-hf", convert("hf-to-megatron", source, folder / "megatron", *options), folder / "hf")


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and actual[name].shape == tensor.shape, name
        assert actual[name].flatten().view(torch.uint8).equal(tensor.flatten().view(torch.uint8)), name


def with_tensors(source, folder, tensors, **config):
    """A copy of the model with those tensors. Every other one lies in a second shard, apart from its neighbours."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    files = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return tiny.edit_config(folder, **config)


def read_with(change):
    """Reads a model whose tensor rules pass through `change`."""

    class Changed(Architecture):
        def tensor_rules(self):
            return [change(rule) for rule in super().tensor_rules()]

    def read(config, where):
        model = read_architecture(config, where)
        return Changed(**{field.name: getattr(model, field.name) for field in fields(model)})

    return read


def fp8_config(block):
    return {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": block}


def as_fp8(tensors, block, scale_dtype=torch.float32):
    """The projections in FP8 with random scales, and all else in bf16."""
    generator, stored = torch.Generator().manual_seed(0), {}
    for name, tensor in tensors.items():
        if "_proj" not in name or tensor.dim() < 2:
            stored[name] = tensor.bfloat16()
            continue
        grid = *tensor.shape[:-2], -(-tensor.shape[-2] // block[0]), -(-tensor.shape[-1] // block[1])
        scales = torch.empty(grid).uniform_(0.003, 0.02, generator=generator)
        is_bytes = scale_dtype == torch.uint8
        stored[name] = (tensor * 100).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = (
            scales.to(torch.float8_e8m0fnu).view(torch.uint8) if is_bytes else scales.to(scale_dtype)
        )
    return stored


def dequantized_by_transformers(stored, block):
    """It takes only whole blocks, so the weights are padded for it."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("_scale_inv")}
    for name, weight in tensors.items():
        if weight.dtype == torch.float8_e4m3fn:
            rows, columns = weight.shape[-2:]
            padded = torch.nn.functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
            whole = Fp8Dequantize(None)._dequantize_one(padded, stored[f"{name}_scale_inv"], torch.bfloat16)
            tensors[name] = whole[..., :rows, :columns].contiguous()
    return tensors
