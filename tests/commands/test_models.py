"""Whole runs of each family, with LoRA, and with what the recipe changes about a model."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer, MinistralConfig, MinistralForCausalLM

from rlcore.cli.main import main
from rlcore.commands.proofs.verify import verify
from rlcore.config.load import recipe_for_model
from rlcore.run.model_files import read_models
from tests.support import families, oracle, tiny
from tests.support.runs import as_under_torchrun, assert_in_sync, assert_same_run, read_jsonl, train_in_pool

SHORT = "train.steps=2 optim.lr=1e-2 eval.sets={}"


@pytest.mark.parametrize("family", families.NAMES[1:])
def test_the_engine_follows_the_trainer(ranks, tiny_recipe, family_model, tmp_path, family):
    train_in_pool(ranks(1), tiny_recipe, tmp_path, f"model.path={family_model(family)} {SHORT}")
    assert_in_sync(tmp_path, family_model(family), steps=2)


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("qwen3_moe", "algorithm.name=ppo algorithm.behave_imp_weight_cap=5", "parallel.ep=2 train.offload=true"),
        ("llama", "model.lora.rank=4 algorithm.kl_coef=0.1", "parallel.pp=2 parallel.vpp=2 train.offload=true"),
    ],
)
def test_layout_changes_nothing(ranks, tiny_recipe, family_model, tmp_path, family, settings, layout):
    settings = f"model.path={family_model(family)} train.steps=2 eval.sets={{}} {settings}"
    alone = train_in_pool(ranks(1), tiny_recipe, tmp_path / "alone", settings)
    assert_same_run(train_in_pool(ranks(2), tiny_recipe, tmp_path / "split", f"{settings} {layout}"), alone)
    last = read_jsonl(alone / "metrics.jsonl")[-1]
    assert 1 < last["actor/expert_load"] < 2 if "moe" in family else last["actor/kl"] > 0


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_bfloat16(ranks, tiny_recipe, family_model, tmp_path, family):
    settings = f"model.path={family_model(family)} model.dtype=bfloat16 model.lora.rank=2 {SHORT}"
    rows = read_jsonl(train_in_pool(ranks(1), tiny_recipe, tmp_path, settings) / "metrics.jsonl")
    assert all(1 < row["actor/logprob_error"] < 1.05 and row["actor/grad_norm"] > 0 for row in rows)


def test_the_routers_bias_keeps_every_bit_in_a_bfloat16_run(ranks, tiny_recipe, family_model, tmp_path):
    """In bf16, the tiny model's biases would all be equal, and engine and trainer would choose other experts."""
    source = family_model("glm4_moe")
    settings = f"model.path={source} model.dtype=bfloat16 parallel.pp=2 algorithm.name=ppo {SHORT}"
    rows = read_jsonl(train_in_pool(ranks(2), tiny_recipe, tmp_path, settings) / "metrics.jsonl")
    assert all(1 < row["actor/logprob_error"] < 1.1 for row in rows)
    assert main(["convert", "megatron-to-hf", str(tmp_path), str(tmp_path / "converted")]) == 0
    before = load_file(source / "model.safetensors")
    biases = [name for name in before if name.endswith("e_score_correction_bias")]
    for folder in ("final", "converted"):
        after = load_file(tmp_path / folder / "model.safetensors")
        assert len(biases) == 4 and all(after[name].equal(before[name]) for name in biases)
        assert after["lm_head.weight"].dtype == torch.bfloat16


def test_lora_leaves_a_merged_model_and_its_adapter(ranks, tiny_recipe, tiny_model, tmp_path):
    train_in_pool(ranks(1), tiny_recipe, tmp_path, f"model.lora.rank=4 {SHORT}")
    assert_in_sync(tmp_path, tiny_model, steps=2)
    peft, ids = PeftModel.from_pretrained(oracle.load(tiny_model), tmp_path / "final/adapter"), torch.arange(40)[None]
    assert peft.peft_config["default"].base_model_name_or_path == str(tiny_model)
    with torch.no_grad():
        oracle.assert_close(peft(ids).logits, oracle.load(tmp_path / "final")(ids).logits, "the logits")


def test_overrides_and_a_template_reach_the_trainer_the_engine_and_final(ranks, tiny_recipe, family_model, tmp_path):
    template = tiny.TEMPLATE.replace("<s>", "<s>$\n{NEW}")
    (tmp_path / "mine.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    overrides = "model.config_overrides.sliding_window=3 model.config_overrides.rope_parameters.rope_theta=9"
    settings = f"model.path={family_model('mistral')} model.chat_template={tmp_path / 'mine.jinja'} {overrides}"
    run = train_in_pool(ranks(1), tiny_recipe, tmp_path / "run", f"{settings} train.steps=1 optim.lr=0 eval.sets={{}}")

    assert AutoTokenizer.from_pretrained(run / "final").chat_template == template
    config = json.loads((run / "final/config.json").read_text())
    assert (config["sliding_window"], config["rope_parameters"]) == (3, {"rope_type": "default", "rope_theta": 9})
    samples, (metrics,) = read_jsonl(run / "samples/step_1.jsonl"), read_jsonl(run / "metrics.jsonl")
    assert all(sample["prompt"].startswith("<s>$\n{NEW}") for sample in samples)
    model = oracle.load(run / "final")
    entropies = [oracle.token_logprobs(model, each["prompt_ids"], each["response_ids"])[1] for each in samples]
    assert metrics["actor/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-5)
    assert metrics["actor/logprob_error"] < 1.001


def test_a_critic_takes_the_recipes_template_too(tmp_path):
    folder = tiny.save_model(tmp_path, template="{{ raise_exception('no') }}")
    models = read_models(recipe_for_model(str(folder), [f"model.chat_template={tiny.TEMPLATE}"]), ["policy", "critic"])
    assert models["critic"].chat.template == tiny.TEMPLATE


@pytest.mark.parametrize(("changes", "message"), [({}, "does not know"), ({"auto_map": {}}, "model.trust_remote_code")])
def test_verify_refuses_a_model_that_transformers_cannot_run(capsys, tmp_path, changes, message):
    folder = tiny.edit_config(tiny.save_model(tmp_path), model_type="mine", **changes)
    assert main(["verify", str(folder), "model.families.mine=rlcore.families.llama:declare_llama"]) == 2
    assert message in capsys.readouterr().err


def test_verify_takes_the_manuals_family_a_megatron_checkpoint_and_overrides(cpu_ranks, tmp_path):
    page = (Path(__file__).parents[2] / "docs/adding-a-family.md").read_text()
    (tmp_path / "mine.py").write_text(page.split("```python")[1].partition("```")[0])
    windows = {name: families.FIELDS["gemma3"][name] for name in ("sliding_window", "layer_types")}
    source = tiny.save_randomized(MinistralForCausalLM(MinistralConfig(**families.SHARED | windows)), tmp_path / "hf")
    family = f"model.families.ministral={tmp_path / 'mine.py'}:declare"
    assert main(["convert", "hf-to-megatron", str(source), str(tmp_path / "megatron"), family]) == 0
    overrides = [family, "parallel.pp=2", "parallel.vpp=2", "model.config_overrides.rms_norm_eps=0.5"]
    recipe = recipe_for_model(str(tmp_path / "megatron"), [*overrides, "rollout.engine=builtin"])
    cpu_ranks(2).run(as_under_torchrun, verify, recipe)  # it raises where they differ
