import re
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

import pytest

from rlcore.config.schema.experience import RolloutConfig
from rlcore.core.errors import UserError
from rlcore.rollout.choice import choose_engine
from tests.support.workers import pretrained


@pytest.fixture
def choose(tiny_model, monkeypatch):
    def engine(installed, device, head_dim=64, **settings):
        def version(_):
            if installed is None:
                raise PackageNotFoundError
            return installed

        monkeypatch.setattr("rlcore.rollout.choice.version", version)
        model = replace(pretrained(tiny_model).architecture, head_dim=head_dim)
        return choose_engine(RolloutConfig(**settings), model, device)

    return engine


def test_auto_takes_vllm_where_it_can_run_and_says_why_not(choose):
    assert choose("0.32.0", "cuda") == ("vllm", "vLLM 0.32.0")
    assert choose("0.32.0+cpu", "cpu")[0] == "vllm"
    assert choose(None, "cuda") == ("builtin", "built-in, because vLLM is not installed")
    assert "is built for cuda" in choose("0.32.0", "cpu")[1]
    assert "head size of 16" in choose("0.32.0+cpu", "cpu", head_dim=16)[1]


@pytest.mark.parametrize(
    ("installed", "settings", "message"),
    [
        (None, {"engine": "vllm"}, "rollout.engine=vllm needs vLLM, but vLLM is not installed"),
        (None, {"vllm": {"enforce_eager": True}}, "rollout.vllm needs vLLM"),
        ("0.32.0", {"engine": "builtin", "tp": 2}, "rollout.tp=2 needs vLLM"),
        ("0.32.0", {"tp": 3}, "use 1 or 2 or 4 or 8"),
        ("0.32.0", {"vllm": {"tensor_parallel_size": 2}}, "set rollout.tp instead"),
        ("0.32.0", {"vllm": {"load_format": {}}}, "training depends on its value"),
        ("0.32.0", {"vllm": {"hf_overrides": {}}}, "set model.config_overrides instead"),
        ("0.32.0", {"vllm": {"load_format": "auto"}}, "rollout.vllm.load_format cannot be set"),
    ],
)
def test_refused(choose, installed, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        choose(installed, "cuda", **settings)
