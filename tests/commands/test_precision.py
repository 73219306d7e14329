"""Small updates live in the fp32 master weights, or in an adapter. Neither is lost on the way out or in."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from rlcore.algorithms.importance import ImportanceWeights
from rlcore.algorithms.registry import policy_loss_for
from rlcore.cli.main import main
from rlcore.config.load import load_recipe
from tests.support import oracle
from tests.support.runs import train_in_pool

BF16 = "model.dtype=bfloat16 eval.sets={} rollout.max_new_tokens=4"
STILL = "train.steps=1 optim.lr=1e-30 eval.sets={} rollout.max_new_tokens=4"


def exported(source, folder):
    assert main(["convert", "megatron-to-hf", str(source), str(folder), "--dtype=float32"]) == 0
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def small_steps(cpu_ranks, tiny_recipe, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small_steps")
    shutil.copytree(tiny_model, folder / "model")
    oracle.load(tiny_model).bfloat16().save_pretrained(folder / "model")
    train_in_pool(cpu_ranks(1), tiny_recipe, folder / "run", f"{BF16} optim.lr=1e-6 model.path={folder / 'model'}")
    return folder, exported(folder / "run", folder / "masters")


def test_convert_exports_the_masters(small_steps):
    folder, masters = small_steps
    start, final = (load_file(folder / name / "model.safetensors") for name in ("model", "run/final"))
    moved = [
        torch.cat([(own[name] != start[name]).flatten() for name in start]).float().mean() for own in (masters, final)
    ]
    assert moved[0] > 0.9 and moved[1] < 0.05
    torch.testing.assert_close({name: weight.bfloat16() for name, weight in masters.items()}, final, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "size", "settings"),
    [("run/checkpoints/step_3", 4, f"{BF16} parallel.tp=2"), ("run/checkpoints/step_3", 1, ""), ("masters", 1, BF16)],
    ids=["bf16", "fp32", "export"],
)
def test_a_new_run_starts_from_the_masters(cpu_ranks, tiny_recipe, small_steps, tmp_path, source, size, settings):
    folder, masters = small_steps
    run = train_in_pool(
        cpu_ranks(size), tiny_recipe, tmp_path / "run", f"{STILL} {settings} model.path={folder / source}"
    )
    torch.testing.assert_close(exported(run, tmp_path / "again"), masters, rtol=0, atol=1e-20)


@pytest.fixture
def adapter(tiny_model, tmp_path):
    """As PEFT itself saves one."""
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], use_rslora=True, init_lora_weights=False)
    peft.get_peft_model(oracle.load(tiny_model), config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def merged_by_peft(base, adapter):
    return peft.PeftModel.from_pretrained(oracle.load(base), adapter).merge_and_unload().state_dict()


def test_a_run_starts_from_a_peft_adapter(cpu_ranks, tiny_recipe, tiny_model, adapter, tmp_path):
    run = train_in_pool(cpu_ranks(2), tiny_recipe, tmp_path / "run", f"{STILL} model.path={adapter} parallel.tp=2")
    torch.testing.assert_close(oracle.load(run / "final").state_dict(), merged_by_peft(tiny_model, adapter))


def test_an_adapter_that_is_trained_on_another_holds_both(cpu_ranks, tiny_recipe, tiny_model, adapter, tmp_path):
    lora = "model.lora.rank=4 model.lora.targets=[q_proj,v_proj] train.steps=2 eval.sets={}"
    run = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "run", f"model.path={adapter} {lora}")
    final = oracle.load(run / "final").state_dict()
    assert json.loads((run / "final/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tiny_model
    )
    torch.testing.assert_close(merged_by_peft(tiny_model, run / "final/adapter"), final)
    exported(run, tmp_path / "hf")
    torch.testing.assert_close(merged_by_peft(tiny_model, tmp_path / "hf/adapter"), final)


@pytest.mark.parametrize(
    "fault", ["use_dora=True", "holds a model's weights and an adapter", "which is not a model's folder"]
)
def test_an_adapter_is_never_ignored_or_half_read(tiny_model, adapter, tmp_path, capsys, fault):
    file = adapter / "adapter_config.json"
    changes = (
        {"use_dora": True} if "dora" in fault else {"base_model_name_or_path": "/gone"} if "folder" in fault else {}
    )
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    if not changes:
        shutil.copytree(tiny_model, adapter, dirs_exist_ok=True)
    assert main(["convert", "hf-to-megatron", str(adapter), str(tmp_path / "out")]) == 2
    assert fault in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (["model.dtype=bfloat16"], [0.5, 2, 2, 0.5, 3, 0]),
        (["model.dtype=float32"], [1, 1, 1, 0.5, 3, 0]),
        (["model.dtype=bfloat16", "algorithm.behave_imp_weight_cap=4"], [0.5, 3, 0, 0.5, 3, 0]),
        (["model.dtype=bfloat16", "algorithm.loss=LOSS"], [1] * 6),
    ],
)
def test_the_weights_of_fresh_and_stale_tokens(tmp_path, settings, weights):
    (tmp_path / "loss.py").write_text("def loss(logprobs, engine_logprobs): return logprobs - engine_logprobs")
    overrides = [each.replace("LOSS", f"{tmp_path}/loss.py:loss") for each in settings]
    recipe = load_recipe({"model": {"path": "m"}, "data": {"path": "d"}}, overrides)
    rule = ImportanceWeights.of(recipe, policy_loss_for(recipe.algorithm))
    assert rule(torch.tensor([0.5, 3, 20] * 2), torch.tensor([0.0] * 3 + [1] * 3)).tolist() == weights
