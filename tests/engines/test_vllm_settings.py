"""What rlcore does with `rollout.vllm`. None of this needs vLLM."""

from unittest.mock import patch

import pytest
import torch

from rlcore.commands.check import check
from rlcore.commands.plan import Planner
from rlcore.commands.proofs.rehearse import rehearse
from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError
from rlcore.engines.vllm.arguments import engine_arguments
from tests.support.workers import setup_for

COMMANDS = {"check": lambda recipe: check(recipe, 0, 0, 0, "auto"), "plan": Planner.of, "rehearse": rehearse}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.engine=vllm rollout.vllm.enable_expert_parallel=true", "set rollout.ep instead"),
        ("rollout.engine=vllm rollout.vllm.generation_config=auto", "would change the log-probs"),
        ("rollout.engine=auto rollout.vllm.quantization=fp8", "rollout.vllm.quantization cannot be set"),
        ("rollout.engine=vllm rollout.vllm.enforce_eagre=true", "did you mean enforce_eager"),
        ("rollout.engine=builtin rollout.vllm.enforce_eager=true", "rollout.vllm needs vLLM"),
    ],
)
def test_every_command_refuses_what_train_refuses(tiny_recipe, command, overrides, message):
    with pytest.raises(UserError, match=message):
        COMMANDS[command](load_recipe(str(tiny_recipe), overrides.split()))


def test_an_entry_of_a_block_keeps_rlcores_own_entries(tiny_model):
    entries = [
        "compilation_config.mode=0",
        "compilation_config.pass_config.enable_sp=false",
        "additional_config.mine=1",
    ]
    setup = setup_for(tiny_model, " ".join(f"rollout.vllm.{entry}" for entry in entries))
    with patch("rlcore.engines.vllm.arguments.config_folder"):
        arguments = engine_arguments(setup.recipe, setup.source, 256, torch.device("cuda", 3))
    passes = {"fuse_allreduce_rms": False, "enable_sp": False}
    assert arguments["compilation_config"] == {"mode": 0, "pass_config": passes}
    assert arguments["additional_config"] == {"rlcore_device_index": 3, "mine": 1}
