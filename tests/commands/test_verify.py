import shutil
from unittest.mock import patch

import pytest
import torch.distributed as dist

from rlcore.commands.proofs.verify import verify
from rlcore.config.load import recipe_for_model
from rlcore.core.errors import RunError
from rlcore.engines.builtin.decoder import Decoder
from rlcore.weights.loader import load_pretrained
from tests.support import tiny
from tests.support.runs import as_under_torchrun, rlcore


@pytest.mark.parametrize("layout", ["launcher=torchrun", "parallel.tp=2"])
def test_a_sound_model_passes(tiny_model, layout):
    printed = rlcore("verify", tiny_model, layout, "rollout.temperature=0.7").stdout
    rows = [line.split() for line in printed.splitlines()[-3:]]
    assert [row[:3] for row in rows] == [
        ["Megatron", "-", "transformers"],
        ["engine", "-", "transformers"],
        ["engine", "-", "Megatron"],
    ]
    assert all(float(row[5]) < 1e-4 and row[6] == "ok" for row in rows)


@pytest.mark.accept
@pytest.mark.parametrize("family", ["kimi_k2", "qwen3_next", "qwen3_5", "qwen3_5_moe", "glm4_moe"])
def test_a_large_family_passes(family_model, tmp_path, family):
    """transformers does not know Kimi-K2's `model_type`."""
    folder = shutil.copytree(family_model(family.replace("kimi_k2", "deepseek_v3")), tmp_path / "model")
    printed = rlcore("verify", tiny.edit_config(folder, model_type=family), "launcher=torchrun").stdout
    assert all(float(line.split()[5]) < 1e-4 for line in printed.splitlines()[-3:])


def _verdict(recipe, damaged):
    def load_and_damage(chunks, *arguments):
        load_pretrained(chunks, *arguments)
        for name, weight in chunks[0].named_parameters():
            if name == damaged and dist.get_rank() == dist.get_world_size() - 1:
                weight.detach().mul_(1.2)

    logits = Decoder.logits
    with (
        patch("rlcore.trainer.role_model.load_pretrained", load_and_damage),
        patch.object(Decoder, "logits", lambda *call: logits(*call) * (1.2 if damaged == "engine" else 1)),
    ):
        try:
            as_under_torchrun(verify, recipe)
        except RunError as error:
            return str(error)


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        ("decoder.layers.0.mlp.linear_fc2.weight", "Megatron departs from transformers first in layer 3,"),
        ("decoder.layers.1.self_attention.linear_qkv.weight", "first in layer 4,"),
        ("decoder.final_layernorm.weight", "look at the final norm"),
        ("engine", "the engine departs from transformers"),
    ],
)
def test_a_fault_is_located(cpu_ranks, tiny_model, damaged, message):
    layout = ["parallel.tp=2", "parallel.pp=2", "parallel.sequence_parallel=true", "rollout.engine=builtin"]
    assert message in cpu_ranks(4).run(_verdict, recipe_for_model(str(tiny_model), layout), damaged)[0]


def test_a_fault_is_located_under_context_parallelism(cpu_ranks, tiny_model):
    recipe = recipe_for_model(str(tiny_model), ["parallel.cp=2", "rollout.engine=builtin"])
    assert "first in layer 2," in cpu_ranks(2).run(_verdict, recipe, "decoder.layers.2.mlp.linear_fc2.weight")[0]
