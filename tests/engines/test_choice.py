import re
from dataclasses import replace

import pytest

from rlcore.config.schema.experience import RolloutConfig
from rlcore.core.errors import UserError
from rlcore.core.machine import Machine
from rlcore.engines.choice import check_vllm_settings, choose_engine
from rlcore.families.registry import read_architecture
from tests.support.workers import pretrained
from tools.shapes import SHAPES


@pytest.fixture
def choose(tiny_model):
    def engine(installed, device, head_dim=64, is_users_family=False, **settings):
        model = replace(pretrained(tiny_model).architecture, head_dim=head_dim)
        machine = Machine(device, vllm_version=installed)
        return choose_engine(RolloutConfig(**settings), model, machine, "llama", is_users_family)

    return engine


def test_auto_takes_vllm_where_it_can_run_and_says_why_not(choose):
    assert choose("0.36.0", "cuda") == ("vllm", "vLLM 0.36.0")
    assert choose("0.36.2.post1+cu130", "cuda")[0] == choose("0.36.0+cpu", "cpu")[0] == "vllm"
    assert choose(None, "cuda") == ("builtin", "built-in, because vLLM is not installed")
    assert "is built for cuda" in choose("0.36.0", "cpu")[1]
    assert "head size of 16" in choose("0.36.0+cpu", "cpu", head_dim=16)[1]
    assert "may not know your family" in choose("0.36.0", "cuda", is_users_family=True)[1]
    assert choose("0.36.0", "cuda", is_users_family=True, engine="vllm")[0] == "vllm"


@pytest.mark.parametrize("version", ["0.32.0", "0.37.0", "0.360.0", "0.36.0rc1", "0.36.1.dev7+g1a2b3c"])
def test_an_untested_version_is_refused_by_name(choose, version):
    named = f"vLLM {version} is installed, and rlcore works only with vLLM 0.36"
    for engine in ("auto", "vllm"):
        with pytest.raises(UserError, match=re.escape(named)):
            choose(version, "cuda", engine=engine)
    assert choose(version, "cuda", engine="builtin") == ("builtin", "built-in")


def test_on_cpus_vllm_reports_no_routes_beside_latent_attention():
    model, machine = read_architecture(SHAPES["deepseek_v3"], "config.json"), Machine("cpu", vllm_version="0.36.0+cpu")
    engines = [choose_engine(RolloutConfig(replay_routing=each), model, machine)[0] for each in (False, True)]
    assert engines == ["vllm", "builtin"]


def test_on_cpus_auto_names_an_untested_version_and_falls_back(choose):
    engine, description = choose("0.32.0+cpu", "cpu")
    assert engine == "builtin" and "vLLM 0.32.0+cpu is installed" in description
    with pytest.raises(UserError, match=r"rollout\.tp=2 cannot be used: vLLM 0\.32\.0\+cpu is installed"):
        choose("0.32.0+cpu", "cpu", tp=2)


@pytest.mark.parametrize(
    ("installed", "settings", "message"),
    [
        (None, {"engine": "vllm"}, "rollout.engine=vllm needs vLLM, but vLLM is not installed"),
        (None, {"vllm": {"enforce_eager": True}}, "rollout.vllm needs vLLM"),
        ("0.36.0", {"engine": "builtin", "tp": 2}, "rollout.tp=2 needs vLLM"),
        ("0.36.0", {"tp": 3}, "use 1 or 2 or 4 or 8"),
        (None, {"ep": 2}, "rollout.ep=2 needs vLLM"),
        ("0.36.0", {"tp": 2, "ep": 2}, "rollout.ep=2 has no effect"),
        ("0.36.0", {"vllm": {"enable_eplb": True}}, "needs each weight to stay where vLLM first put it"),
        ("0.36.0", {"vllm": {"tensor_parallel_size": 2}}, "set rollout.tp instead"),
        ("0.36.0", {"vllm": {"quantization": "fp8"}}, "rlcore cannot sync weights into a quantized engine; remove it"),
        ("0.36.0", {"vllm": {"return_sampling_mask": True}}, "set rollout.top_k instead"),
        ("0.36.0", {"replay_routing": True, "vllm": {"enable_prefix_caching": False}}, "needs vLLM's prefix cache"),
        ("0.36.0", {"vllm": {"hf_overrides": {}}}, "set model.config_overrides instead"),
        ("0.36.0", {"vllm": {"load_format": "auto"}}, "rollout.vllm.load_format cannot be set"),
        ("0.36.0", {"vllm": {"enforce_eagre": True}}, "did you mean enforce_eager?"),
        ("0.36.0", {"vllm": {"compilation_config": 0}}, "rollout.vllm.compilation_config must be a block"),
    ],
)
def test_refused(choose, installed, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        choose(installed, "cuda", **settings)


def test_with_ep_a_replica_splits_the_experts_and_not_their_channels():
    model = read_architecture(SHAPES["qwen3_30b_a3b"] | {"num_experts": 24, "moe_intermediate_size": 100}, "config")
    check_vllm_settings(RolloutConfig(tp=8, ep=8), model)
    refusals = {
        (8, 1): "rollout.tp=8 does not fit .* 100 channels of an expert",
        (16, 16): "rollout.tp=16 with rollout.ep=16 does not fit .* 24 experts",
        (8, 2): "rollout.ep=2 must be 1 or equal rollout.tp=8",
    }
    for (tp, ep), message in refusals.items():
        with pytest.raises(UserError, match=message):
            check_vllm_settings(RolloutConfig(tp=tp, ep=ep), model)
