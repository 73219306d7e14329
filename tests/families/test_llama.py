import re
from dataclasses import replace

import pytest

from rlcore.config.schema.models import ModelConfig, ParallelConfig
from rlcore.core.errors import UserError
from rlcore.families.layouts import check_split, layout_for
from rlcore.families.registry import read_architecture
from tests.support.tiny import AWKWARD

CONFIG = AWKWARD | {"model_type": "llama"}
MODEL = read_architecture(CONFIG, "config.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "made_up"}, "model_type='made_up' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures="),
        ({"sliding_window": 8}, "unsupported field sliding_window"),
        ({"quantization_config": {"bits": 4}}, "unquantized"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type='dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "default", "factor": 2}}, "factor is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_size": None}, "lacks the field hidden_size"),
        ({"num_hidden_layers": "5"}, "num_hidden_layers='5' must be a positive int"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"pad_token_id": 101}, "pad_token_id=101"),
    ],
)
def test_refused(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_architecture(CONFIG | changes, "config.json")


def test_the_user_can_vouch_for_an_unknown_field():
    settings = ModelConfig(ignore_config_fields=["trained_by"])
    assert read_architecture(CONFIG | {"trained_by": "me"}, "config.json", settings) == MODEL


def test_padding_id_counted_from_the_end():
    assert read_architecture(CONFIG | {"pad_token_id": -1}, "config.json").padding_id == 100


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (ParallelConfig(tp=2), "parallel.tp=2 does not divide this model's 9 attention heads; use 1 or 3"),
        (
            ParallelConfig(tp=9),
            "3 key-value heads, nor is it a multiple of that number that divides their 48 channels; use 1 or 3",
        ),
        (ParallelConfig(pp=6), "parallel.pp=6 exceeds this model's 5 layers"),
        (ParallelConfig(pp=2, stage_layers=[1, 2]), "must add up to this model's 5 layers"),
    ],
)
def test_impossible_layout(parallel, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_split(parallel, replace(MODEL, heads=9, kv_heads=3, ffn=72))


def test_tp_is_a_divisor_or_a_multiple_of_the_kv_heads():
    with pytest.raises(UserError, match=r"parallel\.tp=3 does not divide this model's 2 key-value .*; use 1, 2 or 4$"):
        check_split(ParallelConfig(tp=3), replace(MODEL, heads=12, kv_heads=2, ffn=72))


def test_spare_layers_go_to_the_first_stages():
    assert layout_for(ParallelConfig(pp=3), MODEL, dp=1).stage_layers == (2, 2, 1)
